# tutti-emulated-tests: the objects of tutti-tests, with the kernels compiled for the CPU, on a
# stand-in for CUDA's runtime and driver.

add_library(tutti_emulator SHARED blocks.cc device.cc memory.cc streams.cc)
target_include_directories(tutti_emulator PRIVATE ${PROJECT_SOURCE_DIR})
target_include_directories(tutti_emulator SYSTEM PUBLIC ${CUDAToolkit_INCLUDE_DIRS})
target_link_libraries(tutti_emulator PRIVATE Boost::context Threads::Threads)
target_compile_options(tutti_emulator PRIVATE -O2 -ftls-model=initial-exec)
# Its calls to itself must not reach the virtual GPUs.
target_link_options(tutti_emulator PRIVATE LINKER:-Bsymbolic-functions)
set_target_properties(tutti_emulator PROPERTIES OUTPUT_NAME cuda SOVERSION 1 CXX_VISIBILITY_PRESET default
                      LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib/stand-ins/emulator)

if(NCCL_INCLUDE_DIR)
  add_stand_in(nccl nccl 2)
  target_include_directories(tutti_stand_in_nccl SYSTEM PRIVATE ${NCCL_INCLUDE_DIR})
  target_link_libraries(tutti_stand_in_nccl PRIVATE tutti_emulator)
  target_link_options(tutti_stand_in_nccl PRIVATE LINKER:-Bsymbolic-functions)
endif()

# One file, so that the kernels share their loops.
file(GLOB kernels CONFIGURE_DEPENDS ../../cuda/kernels/*.cu ../cuda/*.cu)
list(TRANSFORM kernels REPLACE "(.+)" "#include \"\\1\"\n")
string(JOIN "" includes ${kernels})
file(GENERATE OUTPUT kernels.cc CONTENT "#include \"tests/emulator/device_code.h\"\n${includes}")
add_library(tutti_emulated_kernels OBJECT ${CMAKE_CURRENT_BINARY_DIR}/kernels.cc)
target_include_directories(tutti_emulated_kernels BEFORE PRIVATE include)
target_link_libraries(tutti_emulated_kernels PRIVATE tutti_internal tutti_emulator)
# nvcc is the judge of this code's warnings.
target_compile_options(tutti_emulated_kernels PRIVATE -w -O1 -ffp-contract=off -fno-strict-aliasing -ftls-model=initial-exec)
set_target_properties(tutti_emulated_kernels PROPERTIES UNITY_BUILD OFF)

add_executable(tutti-emulated-tests)
target_link_libraries(tutti-emulated-tests PRIVATE tutti_test_objects tutti_emulated_kernels tutti_emulator)
set_target_properties(tutti-emulated-tests PROPERTIES LINKER_LANGUAGE CXX)
add_dependencies(tutti-emulated-tests tutti_stand_ins)
