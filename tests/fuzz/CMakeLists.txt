# libFuzzer targets. Only the library is traced for coverage, which is slow.
target_compile_options(tutti_objects PRIVATE -fsanitize=fuzzer-no-link)
foreach(target handshake frames store)
  add_executable(tutti-fuzz-${target} ${target}.cc)
  target_link_libraries(tutti-fuzz-${target} PRIVATE tutti_static)
  target_link_options(tutti-fuzz-${target} PRIVATE -fsanitize=fuzzer)
endforeach()
