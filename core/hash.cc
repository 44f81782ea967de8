#include "core/hash.h"

#include <sys/random.h>

#include "core/error.h"

namespace tutti {

// std::random_device may need a file descriptor, and none may be left.
uint64_t random_word() {
  uint64_t word = 0;
  checked(getentropy(&word, sizeof word), "get random bytes");
  return word;
}

}  // namespace tutti
