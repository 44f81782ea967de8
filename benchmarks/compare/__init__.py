"""Times tutti beside its peers on this machine, and sets the results against its targets."""
