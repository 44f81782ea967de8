#include "transport/rendezvous/mpi_state.h"

#include <dlfcn.h>
#include <link.h>

#include <charconv>
#include <string>
#include <string_view>
#include <vector>

namespace tutti {
namespace {

constexpr size_t kMaxMpiVersionBytes =
    8192;  // MPI_MAX_LIBRARY_VERSION_STRING in MPICH, the largest.

// Looks in the loaded libraries with `name` in their path, which Python keeps out of the global
// scope, and then in that scope. The libraries stay loaded.
void* find_loaded_symbol(std::string_view name, const char* symbol) {
  std::vector<std::string> paths;
  dl_iterate_phdr(
      [](dl_phdr_info* library, size_t, void* list) {
        static_cast<std::vector<std::string>*>(list)->emplace_back(library->dlpi_name);
        return 0;
      },
      &paths);
  for (const std::string& path : paths) {
    if (path.find(name) == std::string::npos) continue;
    void* library = dlopen(path.c_str(), RTLD_LAZY | RTLD_NOLOAD);
    if (void* found = library != nullptr ? dlsym(library, symbol) : nullptr) return found;
  }
  return dlsym(RTLD_DEFAULT, symbol);
}

}  // namespace

MpiState mpi_state() {
  void* symbol = find_loaded_symbol("/libmpi", "MPI_Initialized");
  if (symbol == nullptr) return MpiState::absent;
  int initialized = 0;
  reinterpret_cast<int (*)(int*)>(symbol)(&initialized);
  return initialized != 0 ? MpiState::initialized : MpiState::loaded;
}

int open_mpi_version() {
  void* symbol = find_loaded_symbol("/libmpi", "MPI_Get_library_version");
  if (symbol == nullptr) return 0;
  std::string text(kMaxMpiVersionBytes, '\0');
  int length = 0;
  reinterpret_cast<int (*)(char*, int*)>(symbol)(text.data(), &length);
  constexpr std::string_view kName = "Open MPI v";
  int version = 0;
  if (text.starts_with(kName)) std::from_chars(&text[kName.size()], &text.back(), version);
  return version;
}

bool is_pmi2_initialized() {
  void* symbol = find_loaded_symbol("/libpmi2", "PMI2_Initialized");
  return symbol != nullptr && reinterpret_cast<int (*)()>(symbol)() != 0;
}

}  // namespace tutti
