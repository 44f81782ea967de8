# The extension of the Python package tutti, as pip builds it.
cmake_minimum_required(VERSION 3.22)
project(tutti_python C CXX)

set(TUTTI_BUILD_DIR "" CACHE PATH "A finished build of this checkout, whose library to use")
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module NumPy)
find_package(nanobind CONFIG REQUIRED)

# The library is linked statically, and its symbols are hidden. So any other libtutti in the
# process, such as tutti_torch's or a preloaded one, may be of another version.
if(TUTTI_BUILD_DIR)
  find_package(Threads REQUIRED)
  find_package(fmt REQUIRED)
  find_package(OpenSSL REQUIRED)
  find_package(nlohmann_json REQUIRED)
  find_package(PkgConfig REQUIRED)
  pkg_check_modules(hwloc REQUIRED IMPORTED_TARGET hwloc)
  load_cache(${TUTTI_BUILD_DIR} READ_WITH_PREFIX built_ TUTTI_CUDA)
  if(built_TUTTI_CUDA)
    find_package(CUDAToolkit REQUIRED)
  endif()
  include(${TUTTI_BUILD_DIR}/tutti_static.cmake)
else()
  include(../../cmake/for_wheel.cmake)
  set(CMAKE_UNITY_BUILD ON)  # It builds several times as fast.
  set(CMAKE_UNITY_BUILD_BATCH_SIZE 16)
  add_subdirectory(../.. library EXCLUDE_FROM_ALL)
  set(CMAKE_UNITY_BUILD OFF)
endif()

nanobind_add_module(_native NB_DOMAIN tutti NOMINSIZE NB_SUPPRESS_WARNINGS
  arguments.cc array.cc calls.cc comm_handle.cc communicator.cc element.cc errors.cc interpreter.cc
  memory.cc module.cc numpy.cc operands.cc work.cc)
target_compile_features(_native PRIVATE cxx_std_20)
target_compile_options(_native PRIVATE -Wall -Wextra)
target_link_libraries(_native PRIVATE tutti_static Python::NumPy)
target_link_options(_native PRIVATE LINKER:--version-script,${PROJECT_SOURCE_DIR}/exports.map)
# As one file, so that the steps of a small call can be inlined.
set_target_properties(_native PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0
                      LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tutti)

# The stub is made by importing the package, so that its docstrings are written once.
file(GLOB python_files CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR} tutti/*.py)
foreach(file IN LISTS python_files)
  configure_file(${file} ${file} COPYONLY)
endforeach()
nanobind_add_stub(stub MODULE tutti._native OUTPUT ${PROJECT_BINARY_DIR}/_native.pyi
                  PYTHON_PATH ${PROJECT_BINARY_DIR} PATTERN_FILE ${PROJECT_SOURCE_DIR}/stub_patterns.txt DEPENDS _native)

install(TARGETS _native DESTINATION tutti)
install(FILES ${PROJECT_BINARY_DIR}/_native.pyi DESTINATION tutti)
install(FILES ../../LICENSE DESTINATION ${SKBUILD_METADATA_DIR}/licenses)
