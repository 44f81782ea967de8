#include "transport/rendezvous/file_store.h"

#include <fcntl.h>

#include <cstdlib>
#include <fstream>
#include <iterator>

#include "core/error.h"
#include "transport/rendezvous/rendezvous.h"

namespace tutti {

FileStore::FileStore(std::filesystem::path directory) : directory_(std::move(directory)) {
  std::error_code error;
  std::filesystem::create_directories(directory_, error);
  if (error) {
    throw_invalid("cannot use {} as the rendezvous directory: {}",
                  tutti::in_quotes(directory_.native()), error.message());
  }
}

// Writes a temporary file and renames it, so that a reader never sees half a value.
void FileStore::set(const std::string& key, const std::string& value) {
  const std::string action = "write in " + tutti::in_quotes(directory_.native());
  std::string temporary = directory_ / (key + ".XXXXXX");
  {
    // Close before renaming: NFS shows a file's contents to other hosts only once it is closed.
    const Descriptor file = Descriptor::open([&] { return mkostemp(temporary.data(), O_CLOEXEC); });
    if (!file) fail_errno(action);
    file.write_at(0, value, action);
  }
  checked(std::rename(temporary.c_str(), (directory_ / key).c_str()), action);
}

std::optional<std::string> FileStore::get(const std::string& key) {
  std::ifstream file(directory_ / key, std::ios::binary);
  std::error_code missing;
  if (!file || std::filesystem::file_size(directory_ / key, missing) > kMaxGatheredBytes)
    return std::nullopt;
  return std::string(std::istreambuf_iterator<char>(file), {});
}

}  // namespace tutti
