#include "core/shared_library.h"

#include "tests/support/ranks.h"

namespace tutti::test {
namespace {

TEST(SharedLibraries, AreFoundInAFolderOffTheLoadersPath) {
  const TemporaryDirectory folder;
  in_child([&] {
    const char* file = "libtutti-elsewhere.so";
    expect_error(ErrorCode::unsupported, {"this test needs libtutti-elsewhere.so", folder.path()},
                 [&] { SharedLibrary(file, "this test", folder.path()); });

    Dl_info libm{};
    ASSERT_NE(dladdr(SharedLibrary("libm.so.6", "this test").find<void>("cbrt"), &libm), 0);
    std::filesystem::create_symlink(libm.dli_fname, folder.path() / file);
    expect_error(ErrorCode::unsupported, {file}, [&] { SharedLibrary(file, "this test"); });
    EXPECT_DOUBLE_EQ(
        SharedLibrary(file, "this test", folder.path()).find<double(double)>("cbrt")(27), 3);
  });
}

}  // namespace
}  // namespace tutti::test
