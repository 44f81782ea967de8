# libtutti. The programs and tests link the same objects statically, to reach its insides.

add_library(tutti_internal INTERFACE)
target_include_directories(tutti_internal INTERFACE ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/include)
target_link_libraries(tutti_internal INTERFACE fmt::fmt nlohmann_json::nlohmann_json OpenSSL::SSL PkgConfig::hwloc Threads::Threads ${CMAKE_DL_LIBS})

file(GLOB_RECURSE sources CONFIGURE_DEPENDS core/*.cc transport/*.cc collective/*.cc api/*.cc)
list(FILTER sources EXCLUDE REGEX "/core/[^/]*_loops.cc$")
if(TUTTI_UCX AND ucx_FOUND)
  list(FILTER sources EXCLUDE REGEX "/ucx_absent.cc$")
else()
  list(FILTER sources EXCLUDE REGEX "/transport/ucx/ucx_[^/]*$")
  list(APPEND sources ${PROJECT_SOURCE_DIR}/transport/ucx/ucx_absent.cc)
endif()
if(TUTTI_CUDA)
  file(GLOB_RECURSE device_sources CONFIGURE_DEPENDS cuda/*.cc)
  list(FILTER device_sources EXCLUDE REGEX "/absent.cc$")
  if(NCCL_INCLUDE_DIR)
    list(FILTER device_sources EXCLUDE REGEX "/nccl_absent.cc$")
  else()
    list(FILTER device_sources EXCLUDE REGEX "/((local_)?nccl|nccl/comm).cc$")
  endif()
  target_include_directories(tutti_internal SYSTEM INTERFACE ${CUDAToolkit_INCLUDE_DIRS})
  target_compile_definitions(tutti_internal INTERFACE TUTTI_HAVE_CUDA)
else()
  set(device_sources cuda/absent.cc cuda/setup/gpu_links.cc cuda/setup/kernel_choice.cc cuda/setup/route_choice.cc)
endif()

# The files that use core/test_hooks.h. Only tutti_testable, below, has those hooks.
set(uses_hooks "/(thresholds|job|shared_library|peer|staged|dynamic_relay|device_setup|p2p/connection|replicas)\\.cc$")
list(APPEND sources ${device_sources})
set(hooked_sources ${sources})
list(FILTER hooked_sources INCLUDE REGEX ${uses_hooks})
list(FILTER sources EXCLUDE REGEX ${uses_hooks})

add_library(tutti_objects OBJECT ${sources})
add_library(tutti_hooks_off OBJECT ${hooked_sources})
target_compile_definitions(tutti_hooks_off PRIVATE TUTTI_TEST_HOOKS=0)
foreach(target tutti_objects tutti_hooks_off)
  target_link_libraries(${target} PUBLIC tutti_internal)
endforeach()
set(objects $<TARGET_OBJECTS:tutti_objects>)

# The kernels and CUDA's runtime are apart, since the tests' emulator has its own of both.
set(kernels "")
if(TUTTI_CUDA)
  set(kernels tutti_kernels)
  file(GLOB kernel_sources CONFIGURE_DEPENDS cuda/kernels/*.cu)
  add_library(tutti_kernels OBJECT ${kernel_sources})
  target_link_libraries(tutti_kernels PUBLIC tutti_internal CUDA::cudart_static)
  # No fused multiply-add: host and device must round alike.
  target_compile_options(tutti_kernels PRIVATE --expt-relaxed-constexpr --fmad=false)
  target_compile_definitions(tutti_kernels PRIVATE $<$<BOOL:${TUTTI_JITTER}>:TUTTI_JITTER>)
endif()

# PMIx, UCX and NCCL are loaded at run time; the build needs only their headers. The folders are
# where to look for a copy that is not on the loader's path, and are empty if none was found.
target_compile_definitions(tutti_internal INTERFACE TUTTI_PMIX_LIBDIR="${pmix_LIBDIR}" TUTTI_UCX_LIBDIR="${ucx_LIBDIR}")
target_include_directories(tutti_objects SYSTEM PRIVATE ${ucx_INCLUDE_DIRS})
if(pmix_FOUND)
  target_compile_definitions(tutti_objects PRIVATE TUTTI_HAVE_PMIX)
  target_include_directories(tutti_objects SYSTEM PRIVATE ${pmix_INCLUDE_DIRS})
endif()
if(NCCL_INCLUDE_DIR)
  target_include_directories(tutti_objects SYSTEM PRIVATE ${NCCL_INCLUDE_DIR})
endif()

# The host's vector loops, once for each instruction set.
set(instruction_sets portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64")
  list(APPEND instruction_sets avx2 avx512)
  set(avx2_flags -mavx2 -mf16c)
  set(avx512_flags -mavx512f -mavx512bw -mavx512dq -mavx512vl -mf16c)
endif()
foreach(set IN LISTS instruction_sets)
  add_library(tutti_reduce_${set} OBJECT core/reduce_loops.cc core/compression_loops.cc core/rms_norm_loops.cc)
  target_link_libraries(tutti_reduce_${set} PRIVATE tutti_internal)
  target_compile_definitions(tutti_reduce_${set} PRIVATE TUTTI_REDUCE=reduce_${set} TUTTI_COMPRESS=compress_${set}
                             TUTTI_NORMALIZE=normalize_${set})
  target_compile_options(tutti_reduce_${set} PRIVATE ${${set}_flags} -ffp-contract=off)
  if(TUTTI_SANITIZE)
    # Optimising the instrumented loops takes minutes.
    target_compile_options(tutti_reduce_${set} PRIVATE -O0)
  endif()
  list(APPEND objects $<TARGET_OBJECTS:tutti_reduce_${set}>)
endforeach()

if(TUTTI_TESTS)
  add_library(tutti_testable STATIC EXCLUDE_FROM_ALL ${objects} ${hooked_sources})
  target_link_libraries(tutti_testable PUBLIC tutti_internal)
  target_compile_definitions(tutti_testable PUBLIC TUTTI_TEST_HOOKS=1)
endif()
list(APPEND objects $<TARGET_OBJECTS:tutti_hooks_off>)

add_library(tutti_static STATIC EXCLUDE_FROM_ALL ${objects})
target_link_libraries(tutti_static PUBLIC tutti_internal)
if(TUTTI_CUDA)
  target_sources(tutti_static PRIVATE $<TARGET_OBJECTS:tutti_kernels>)
  target_link_libraries(tutti_static PUBLIC CUDA::cudart_static)
endif()
# Lets bindings/python link a finished build.
export(TARGETS tutti_static tutti_internal FILE ${PROJECT_BINARY_DIR}/tutti_static.cmake)

add_library(tutti SHARED ${objects})
add_library(tutti::tutti ALIAS tutti)
target_link_libraries(tutti PRIVATE tutti_internal ${kernels})
target_link_options(tutti PRIVATE LINKER:--version-script,${PROJECT_SOURCE_DIR}/cmake/exports.map LINKER:--no-undefined)
target_compile_features(tutti INTERFACE cxx_std_17)
target_include_directories(tutti INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:include>)
# A minor version may change the layout of public types, so each has a soname of its own.
set(soversion ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
set_target_properties(tutti PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION ${soversion} LINKER_LANGUAGE CXX
                      TUTTI_CUDA "${TUTTI_CUDA}" EXPORT_PROPERTIES TUTTI_CUDA)
