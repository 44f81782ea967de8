// Preloaded into a launcher, this stops its main thread each time it has woken the thread of its
// PMIx server, as the scheduler of a busy host now and then does.

#include <dlfcn.h>
#include <unistd.h>

#include <cstring>

extern "C" void event_active(void* event, int result, short calls) {
  constexpr int kPauseMicroseconds = 5000;  // Longer than a client takes to close its socket.
  Dl_info caller{};
  dladdr(__builtin_return_address(0), &caller);
  // RTLD_NEXT would miss a libevent that came with a plugin.
  void* library = dlopen(caller.dli_fname, RTLD_LAZY | RTLD_NOLOAD);
  void* real = dlsym(library != nullptr ? library : RTLD_NEXT, "event_active");
  reinterpret_cast<decltype(&event_active)>(real)(event, result, calls);
  if (gettid() == getpid() && std::strstr(caller.dli_fname, "libpmix") != nullptr)
    usleep(kPauseMicroseconds);
}
