#include "transport/rendezvous/file_store.h"

#include <fcntl.h>

#include <cerrno>
#include <cstdlib>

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
  // NFS caches a lookup, even a failed one, until it sees that the directory has changed, which can
  // take a minute. Opening the directory makes it check now.
  const Descriptor directory =
      Descriptor::open([&] { return open(directory_.c_str(), O_RDONLY | O_CLOEXEC); });
  const Descriptor file =
      Descriptor::open([&] { return open((directory_ / key).c_str(), O_RDONLY | O_CLOEXEC); });
  std::string value;
  while (file) {
    char block[16384];
    const ssize_t bytes = read(file.get(), block, sizeof block);
    if (bytes == 0) return value;
    if (bytes < 0 && errno != EINTR) break;
    if (bytes > 0) value.append(block, bytes);
    if (value.size() > kMaxGatheredBytes) return std::nullopt;
  }
  // ESTALE: another NFS client has just replaced the file. EACCES: another user's job left it.
  if (errno == ENOENT || errno == ESTALE || errno == EACCES) return std::nullopt;
  fail_errno("read " + tutti::in_quotes((directory_ / key).native()));
}

}  // namespace tutti
