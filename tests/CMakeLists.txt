find_package(GTest REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS support/*.cc core/*.cc transport/*.cc collective/*.cc simulation/*.cc api/*.cc
     tools/*.cc ../tools/status/*.cc)
if(TUTTI_CUDA)
  file(GLOB device_sources CONFIGURE_DEPENDS cuda/*.cc virtual_gpus/*.cc ../tools/check/*.cc)
else()
  set(device_sources cuda/kernel_choice_test.cc cuda/route_choice_test.cc)
endif()
add_library(tutti_test_objects OBJECT ${sources} ${device_sources})
target_link_libraries(tutti_test_objects PUBLIC tutti_testable GTest::gtest)
# The references must round as written. Less optimisation builds faster.
target_compile_options(tutti_test_objects PRIVATE -ffp-contract=off $<$<CONFIG:Release>:-O1>)
if(TUTTI_SANITIZE)
  target_compile_definitions(tutti_test_objects PRIVATE TUTTI_SANITIZED)
endif()
add_executable(tutti-tests)
target_link_libraries(tutti-tests PRIVATE tutti_test_objects ${kernels})
set_target_properties(tutti-tests PROPERTIES LINKER_LANGUAGE CXX)

# Named as the real library is, in a folder of its own.
function(add_stand_in name library version)
  add_library(tutti_stand_in_${name} SHARED ${PROJECT_SOURCE_DIR}/tests/cuda/stand_ins/${name}.cc)
  target_include_directories(tutti_stand_in_${name} SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
  set_target_properties(tutti_stand_in_${name} PROPERTIES OUTPUT_NAME ${library} SOVERSION ${version}
                        CXX_VISIBILITY_PRESET default LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib/stand-ins/${name})
  add_dependencies(tutti_stand_ins tutti_stand_in_${name})
endfunction()

if(TUTTI_CUDA)
  target_sources(tutti-tests PRIVATE cuda/kernels.cu)
  add_custom_target(tutti_stand_ins)
  add_dependencies(tutti-tests tutti_stand_ins)
  add_stand_in(old_driver cuda 1)
  add_stand_in(nvml nvidia-ml 1)

  # The virtual GPUs take the calls to those functions of CUDA's runtime that they define.
  file(GLOB layer virtual_gpus/*.cc)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${layer})
  foreach(file IN LISTS layer)
    file(STRINGS ${file} wrapped REGEX "^WRAP\\(")
    list(TRANSFORM wrapped REPLACE "^WRAP\\(([A-Za-z]+).*" "LINKER:--wrap=\\1")
    target_link_options(tutti_test_objects INTERFACE ${wrapped})
  endforeach()

  find_package(Boost CONFIG QUIET COMPONENTS context)
  if(TARGET Boost::context)
    add_subdirectory(emulator)
  endif()
endif()

include(GoogleTest)
gtest_discover_tests(tutti-tests DISCOVERY_MODE PRE_TEST NO_PRETTY_VALUES)

if(TUTTI_SANITIZE MATCHES address AND CMAKE_CXX_COMPILER_ID STREQUAL Clang)
  add_subdirectory(fuzz)
endif()

# The public headers are C++17.
add_library(tutti_headers OBJECT programs/headers.cc)
target_link_libraries(tutti_headers PRIVATE tutti $<TARGET_NAME_IF_EXISTS:CUDA::toolkit>)
target_compile_definitions(tutti_headers PRIVATE $<$<BOOL:${TUTTI_CUDA}>:TUTTI_HAVE_CUDA>)
set_target_properties(tutti_headers PROPERTIES CXX_STANDARD 17)

if(TARGET tutti-nccl)
  add_executable(tutti-nccl-tests bindings/nccl_test.cc support/main.cc)
  target_include_directories(tutti-nccl-tests SYSTEM PRIVATE ${NCCL_INCLUDE_DIR})
  target_link_libraries(tutti-nccl-tests PRIVATE tutti-nccl tutti CUDA::cudart_static GTest::gtest)
  add_dependencies(tutti-nccl-tests tutti-nccl-alias)
  gtest_discover_tests(tutti-nccl-tests DISCOVERY_MODE PRE_TEST NO_PRETTY_VALUES)
endif()

set(MPI_CXX_SKIP_MPICXX ON)
find_package(MPI COMPONENTS CXX)
if(MPI_CXX_FOUND AND TUTTI_PROGRAMS)
  add_executable(tutti-mpi-test programs/mpi_test.cc)
  target_link_libraries(tutti-mpi-test PRIVATE tutti MPI::MPI_CXX GTest::gtest)
  add_subdirectory(released)
  add_executable(tutti-program-tests programs/package_test.cc programs/programs_test.cc
                 programs/released_test.cc programs/status_test.cc support/main.cc)
  target_link_libraries(tutti-program-tests PRIVATE tutti GTest::gtest fmt::fmt nlohmann_json::nlohmann_json)
  target_compile_definitions(tutti-program-tests PRIVATE TUTTI_SOURCE_DIR="${PROJECT_SOURCE_DIR}"
                             $<$<BOOL:${TUTTI_CUDA}>:TUTTI_HAVE_CUDA>)
  gtest_discover_tests(tutti-program-tests DISCOVERY_MODE PRE_TEST)
endif()
