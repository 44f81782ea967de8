#pragma once

// The store behind a "file:///directory" rendezvous.

#include <filesystem>

#include <tutti/store.h>

namespace tutti {

// A file per key, in a directory that all ranks see. Only the owning user can read the files.
class FileStore final : public Store {
 public:
  explicit FileStore(std::filesystem::path directory);

  void set(const std::string& key, const std::string& value) override;
  std::optional<std::string> get(const std::string& key) override;

 private:
  std::filesystem::path directory_;
};

}  // namespace tutti
