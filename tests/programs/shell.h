#pragma once

// Runs commands as a user does. The programs lie beside this one, in $BIN.

#include <sys/wait.h>

#include <filesystem>

#include <fmt/format.h>
#include <gtest/gtest.h>

namespace tutti::test {

using testing::IsSubstring;

struct Outcome {
  int status;
  std::string output;
};

inline Outcome run(const std::string& command) {
  // NOLINTBEGIN(concurrency-mt-unsafe,cert-env33-c)
  setenv("BIN", std::filesystem::read_symlink("/proc/self/exe").parent_path().c_str(), 1);
  setenv("COMMAND", command.c_str(), 1);
  FILE* pipe = popen("PATH=\"$BIN:$PATH\" timeout -k 5 280 sh -c \"$COMMAND\" 2>&1", "r");
  // NOLINTEND(concurrency-mt-unsafe,cert-env33-c)
  std::string output;
  for (int c = 0; (c = fgetc(pipe)) != EOF;) output += static_cast<char>(c);
  const int status = pclose(pipe);
  return {WEXITSTATUS(status), output};
}

inline std::string output_of(const std::string& command) {
  const auto [status, output] = run(command);
  EXPECT_EQ(status, 0) << command << "\n" << output;
  return output;
}

inline std::string mpirun(int ranks, const std::string& rest) {
  return fmt::format("mpirun --allow-run-as-root --oversubscribe -np {} {}", ranks, rest);
}

// Runs `commands` in an empty folder, with the checkout in $SOURCE.
inline std::string elsewhere(const std::string& commands) {
  setenv("SOURCE", TUTTI_SOURCE_DIR, 1);  // NOLINT(concurrency-mt-unsafe)
  return output_of("set -e; d=$(mktemp -d); trap 'rm -rf $d' EXIT; cd $d; " + commands);
}

// The same, with tutti installed in $d/prefix. It is moved there afterwards, as a tarball is.
inline std::string installed(const std::string& commands) {
  return elsewhere("cmake --install \"$BIN/..\" --prefix first >/dev/null; mv first prefix; " +
                   commands);
}

inline bool has_gpu() { return output_of("tutti-info").find("GPUs: none") == std::string::npos; }

}  // namespace tutti::test
