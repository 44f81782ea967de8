# The extension of tutti-torch, as pip builds it.
cmake_minimum_required(VERSION 3.22)
project(tutti_torch CXX)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
# Build against the installed torch, which will load the extension. -E ignores the environment
# variables through which pip's build isolation hides it.
execute_process(
  COMMAND ${Python_EXECUTABLE} -E -c "import torch; print(torch.__version__, torch.__path__[0], sep=';', end='')"
  OUTPUT_VARIABLE torch RESULT_VARIABLE failed)
if(failed)
  message(FATAL_ERROR "Install torch first: tutti-torch is built for it. With uv, pass --no-build-isolation.")
endif()
list(POP_FRONT torch torch_version torch_dir)
if(torch_version VERSION_LESS 2.11)
  message(FATAL_ERROR "tutti-torch needs torch 2.11 or later, not ${torch_version}")
endif()

set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
if(tutti_ROOT)
  find_package(tutti REQUIRED)
else()
  include(../../cmake/for_wheel.cmake)
  add_subdirectory(../.. tutti EXCLUDE_FROM_ALL)
endif()
get_target_property(has_cuda tutti::tutti TUTTI_CUDA)
if(has_cuda)
  set(devices "cpu cuda")
else()
  set(devices "cpu")
endif()

Python_add_library(_native MODULE WITH_SOABI backend.cc collectives.cc comm_handle.cc errors.cc groups.cc host_queue.cc
                   interpreter.cc job.cc memory_pool.cc module.cc operands.cc operators.cc p2p.cc recovery.cc
                   request.cc sparse.cc)
target_compile_features(_native PRIVATE cxx_std_20)
target_compile_definitions(_native PRIVATE TUTTI_WITH_CUDA=$<BOOL:${has_cuda}>)
target_compile_options(_native PRIVATE -Wall -Wextra)
# Some methods exist only in later releases of torch, and so cannot say `override`.
target_compile_options(_native PRIVATE $<$<CXX_COMPILER_ID:Clang>:-Wno-inconsistent-missing-override>)
target_include_directories(_native SYSTEM PRIVATE ${torch_dir}/include)
target_link_directories(_native PRIVATE ${torch_dir}/lib)
target_link_libraries(_native PRIVATE tutti::tutti c10 torch_cpu torch_python)
# As one file, so that PyTorch's headers are read once.
set_target_properties(_native PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0 CXX_VISIBILITY_PRESET hidden INSTALL_RPATH $ORIGIN)

file(WRITE ${PROJECT_BINARY_DIR}/torch_version.txt ${torch_version})
file(WRITE ${PROJECT_BINARY_DIR}/devices.txt ${devices})
install(TARGETS _native DESTINATION tutti_torch)
install(FILES ${PROJECT_BINARY_DIR}/torch_version.txt ${PROJECT_BINARY_DIR}/devices.txt DESTINATION tutti_torch)
install(PROGRAMS $<TARGET_FILE:tutti::tutti> DESTINATION tutti_torch RENAME $<TARGET_SONAME_FILE_NAME:tutti::tutti>)
