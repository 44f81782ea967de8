# libFuzzer targets, for a build with Clang and -DTUTTI_SANITIZE=address,undefined,fuzzer-no-link.
foreach(target handshake frames store)
  add_executable(tutti-fuzz-${target} ${target}.cc)
  target_link_libraries(tutti-fuzz-${target} PRIVATE tutti_static)
  target_link_options(tutti-fuzz-${target} PRIVATE -fsanitize=fuzzer)
endforeach()
