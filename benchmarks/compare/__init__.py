"""Times tutti and other libraries on this machine, and compares the results with the targets."""
