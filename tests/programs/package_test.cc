// The ways to get tutti into another project, each in a folder outside the checkout.

#include "shell.h"

namespace tutti::test {
namespace {

constexpr const char* kSum = "rank 2: 3 ranks, whose numbers add up to 3";

TEST(Package, FindPackageServesATransportAndAStoreOfTheUsers) {
  EXPECT_PRED_FORMAT2(
      IsSubstring, "rank 2: the sum is 6",
      installed("cmake -S \"$SOURCE/examples/plug_in\" -B build -DCMAKE_PREFIX_PATH=$d/prefix; "
                "cmake --build build; build/plug_in $d 0 3 & a=$!; build/plug_in $d 1 3 & b=$!; "
                "build/plug_in $d 2 3; wait $a; wait $b"));
}

TEST(Package, FindPackageChecksTheVersion) {
  EXPECT_PRED_FORMAT2(
      IsSubstring, "-- 0.99: 0\n-- 0.1: 1\n",
      installed("printf '%s\\n' 'cmake_minimum_required(VERSION 3.22)' 'project(p C)' "
                "'foreach(v 0.99 0.1)' 'find_package(tutti ${v} QUIET)' "
                "'message(STATUS \"${v}: ${tutti_FOUND}\")' 'endforeach()' >CMakeLists.txt; "
                "cmake -B build -DCMAKE_PREFIX_PATH=$d/prefix"));
}

TEST(Package, PkgConfig) {
  EXPECT_PRED_FORMAT2(
      IsSubstring, kSum,
      installed("lib=$(echo $d/prefix/lib*); export PKG_CONFIG_PATH=$lib/pkgconfig; "
                "c++ -std=c++20 \"$SOURCE/examples/allreduce.cc\" -Wl,-rpath,$lib "
                "$(pkg-config --cflags --libs tutti); " +
                mpirun(3, "./a.out")));
}

TEST(Package, NcclsInterfaceFromC) {
  if (run("command -v example-from_c").status != 0) GTEST_SKIP() << "built without NCCL's header";
  EXPECT_EQ(installed("LD_PRELOAD=$(echo $d/prefix/lib*/libtutti-nccl.so) example-from_c"),
            "both have 3 and 3\n");
}

TEST(Package, HasASonameAndExportsThePublicApiAlone) {
  EXPECT_PRED_FORMAT2(IsSubstring, "libtutti.so.0",
                      output_of("objdump -p \"$BIN/../lib/libtutti.so\" | grep SONAME"));
  // Every word of every exported name is in the public headers.
  EXPECT_EQ(elsewhere("nm -DC --defined-only \"$BIN/../lib/libtutti.so\" | cut -d' ' -f3- | "
                      "sed 's/^[a-z ]* for //; s/[[(<].*//; s/operator.*//' | tr -s ':~' '\\n' | "
                      "sort -u >words; grep -q allreduce words; while read -r word; do "
                      "grep -rqw -- \"$word\" \"$SOURCE/include\" || echo \"$word\"; done <words"),
            "");
}

TEST(Package, TheDebAndTheTarballRun) {
  const std::string output = elsewhere(
      "cpack --config \"$BIN/../CPackConfig.cmake\" -B . >/dev/null; dpkg-deb -f *.deb Depends; "
      "dpkg-deb -x *.deb deb; tar xf *.tar.gz; test -f deb/usr/include/tutti/tutti.h; "
      "deb/usr/bin/tutti-info; tutti-*/bin/tutti-bench barrier --ranks 2");
  for (const char* words : {"libhwloc", "the ranks share memory", "barrier"})
    EXPECT_PRED_FORMAT2(IsSubstring, words, output);
}

// Of what is committed. This is also the build without CUDA.
TEST(Package, FetchContentBuildsTheLibraryAloneAndLeaksNoFlag) {
  if (run("git -C '" TUTTI_SOURCE_DIR "' rev-parse HEAD").status != 0)
    GTEST_SKIP() << "the source is not a git checkout";
  EXPECT_PRED_FORMAT2(
      IsSubstring, kSum,
      elsewhere("cmake -S \"$SOURCE/examples/fetched\" -B build -DTUTTI_CUDA=OFF "
                "-DCMAKE_BUILD_TYPE=None -DCMAKE_EXPORT_COMPILE_COMMANDS=ON "
                "-DCMAKE_UNITY_BUILD=ON -DCMAKE_UNITY_BUILD_BATCH_SIZE=16 "
                "-DTUTTI_URL=\"file://$SOURCE\" -DTUTTI_TAG=$(git -C \"$SOURCE\" rev-parse HEAD); "
                "cmake --build build -j $(nproc); "
                "test -z \"$(grep -E 'tutti-(tests|bench)' build/compile_commands.json)\"; "
                "grep '\"command\".*/allreduce.dir/' build/compile_commands.json >own; "
                "test -z \"$(grep -E ' -[WfOD]' own)\"; " +
                mpirun(3, "build/allreduce")));
}

TEST(OldDriver, IsNamedByTheProgramsAndByNcclsInterface) {
#ifndef TUTTI_HAVE_CUDA
  GTEST_SKIP() << "this build has no CUDA";
#endif
  const std::string with_it = "LD_LIBRARY_PATH=$BIN/../lib/stand-ins/old_driver:$LD_LIBRARY_PATH ";
  constexpr const char* kWords = "the NVIDIA driver is for CUDA 11.4";
  const std::string info = output_of(with_it + "tutti-info");
  EXPECT_PRED_FORMAT2(IsSubstring, kWords, info);
  EXPECT_PRED_FORMAT2(IsSubstring, "NICs", info);
  std::vector<std::string> commands{"tutti-bench allreduce --ranks 2 --memory cuda"};
  if (run("command -v example-from_c").status == 0) commands.emplace_back("example-from_c");
  for (const std::string& command : commands) {
    const Outcome outcome = run(with_it + command);
    EXPECT_NE(outcome.status, 0) << command;
    EXPECT_PRED_FORMAT2(IsSubstring, kWords, outcome.output);
  }
}

}  // namespace
}  // namespace tutti::test
