#pragma once

#include <dlfcn.h>

#include <string>

#include "core/error.h"

namespace tutti {

// A library loaded on first use, so that tutti runs where it is not installed. It stays loaded:
// such libraries leave threads and exit handlers behind.
class SharedLibrary {
 public:
  // `purpose` completes "... needs <file>". A `folder` is tried after the loader's own search, so
  // that LD_LIBRARY_PATH and a copy already loaded come first.
  SharedLibrary(const char* file, const char* purpose, const std::string& folder = "")
      : handle_(dlopen(file, RTLD_NOW)) {
    if (handle_ != nullptr) return;
    std::string reasons = reason();
    if (!folder.empty()) {
      handle_ = dlopen((folder + "/" + file).c_str(), RTLD_NOW);
      if (handle_ != nullptr) return;
      reasons += std::string("; ") + reason();
    }
    fail(ErrorCode::unsupported, "{} needs {}: {}", purpose, file, reasons);
  }

  bool has(const char* name) const { return dlsym(handle_, name) != nullptr; }

  template <class Function>
  Function* find(const char* name) const {
    return reinterpret_cast<Function*>(address_of(name));
  }

 private:
  void* address_of(const char* name) const;
  // NOLINTNEXTLINE(concurrency-mt-unsafe): glibc keeps it per thread.
  static const char* reason() { return dlerror(); }

  void* handle_;
};

// Declares a member that points to `function` in the SharedLibrary member `library`. The second
// macro expands `function` first, since a header may define it as a versioned name.
#define TUTTI_IMPORT(function) TUTTI_IMPORT_SYMBOL(function)
// NOLINTBEGIN(bugprone-macro-parentheses)
#define TUTTI_IMPORT_SYMBOL(symbol) \
  decltype(::symbol)* symbol = library.find<decltype(::symbol)>(#symbol)
// NOLINTEND(bugprone-macro-parentheses)

}  // namespace tutti
