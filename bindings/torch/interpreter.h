#pragma once

// Living inside Python: its signal handlers, its exceptions, and its exit.

#include <chrono>
#include <functional>

namespace tutti::pytorch {

using std::chrono::milliseconds;
using namespace std::chrono_literals;

// Runs Python's signal handlers, if this is the main thread. Throws what they raise.
void check_signals();

// Waits for `is_done`, running Python's signal handlers meanwhile. If a handler raises, calls
// `on_interrupt` and rethrows. Returns false after `timeout`; zero means no limit.
bool poll(const std::function<bool()>& is_done, const std::function<void()>& on_interrupt,
          milliseconds timeout = {});
// Runs a blocking `call` on another thread, while this one polls. `on_interrupt` must end the call.
void run_interruptibly(const std::function<void()>& call,
                       const std::function<void()>& on_interrupt);

// Starts a detached thread that leaves all signals to the program's own threads.
void start_thread(const char* name, std::function<void()> body);

// Whether this thread is in an `except` or `finally` block because of an error. An exit with status
// 0 is none.
bool is_handling_an_error();

// A background thread that takes the GIL once Python is shutting down is killed, and merely
// releasing a tensor can take it. So such threads do that only inside this function, which does
// nothing after `leave_python`.
void with_python(const std::function<void()>& work);
// Waits for the threads that are inside `with_python`. Call it without the GIL.
void leave_python();

}  // namespace tutti::pytorch
