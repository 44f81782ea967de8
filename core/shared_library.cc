#include "core/shared_library.h"

#include "core/test_hooks.h"

namespace tutti {

void* SharedLibrary::address_of(const char* name) const {
  void* symbol = dlsym(handle_, name);
  if (symbol == nullptr) fail(ErrorCode::unsupported, "{}", reason());
  return test_hooks.interpose != nullptr ? test_hooks.interpose(name, symbol) : symbol;
}

}  // namespace tutti
