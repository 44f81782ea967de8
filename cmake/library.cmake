# libtutti. The tests and tutti-info link the same objects statically, to reach its insides.

add_library(tutti_internal INTERFACE)
target_include_directories(tutti_internal INTERFACE ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/include)
target_link_libraries(tutti_internal INTERFACE fmt::fmt PkgConfig::hwloc Threads::Threads ${CMAKE_DL_LIBS})

file(GLOB_RECURSE sources CONFIGURE_DEPENDS core/*.cc transport/*.cc collective/*.cc api/*.cc)
list(FILTER sources EXCLUDE REGEX "reduce_loops")
if(TUTTI_CUDA)
  file(GLOB_RECURSE device_sources CONFIGURE_DEPENDS cuda/*.cc cuda/*.cu)
  list(FILTER device_sources EXCLUDE REGEX "/absent.cc$")
  if(NCCL_INCLUDE_DIR)
    list(FILTER device_sources EXCLUDE REGEX "/nccl_absent.cc$")
  else()
    list(FILTER device_sources EXCLUDE REGEX "/nccl_(local|route).cc$")
  endif()
  target_link_libraries(tutti_internal INTERFACE CUDA::cudart_static)
  target_compile_definitions(tutti_internal INTERFACE TUTTI_HAVE_CUDA)
else()
  set(device_sources cuda/absent.cc cuda/routes/choice.cc)
endif()

add_library(tutti_objects OBJECT ${sources} ${device_sources})
target_link_libraries(tutti_objects PUBLIC tutti_internal)
# No fused multiply-add: host and device must round alike.
target_compile_options(tutti_objects PRIVATE
  "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;--fmad=false>")
set(objects $<TARGET_OBJECTS:tutti_objects>)

# PMIx and NCCL are loaded at run time; the build needs only their headers.
if(pmix_FOUND)
  target_compile_definitions(tutti_objects PRIVATE TUTTI_HAVE_PMIX)
  target_include_directories(tutti_objects SYSTEM PRIVATE ${pmix_INCLUDE_DIRS})
endif()
if(NCCL_INCLUDE_DIR)
  target_include_directories(tutti_objects SYSTEM PRIVATE ${NCCL_INCLUDE_DIR})
endif()

# The host reduction loops, once for each instruction set.
set(instruction_sets portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64")
  list(APPEND instruction_sets avx2 avx512)
  set(avx2_flags -mavx2 -mf16c)
  set(avx512_flags -mavx512f -mavx512bw -mavx512dq -mavx512vl -mf16c)
endif()
foreach(set IN LISTS instruction_sets)
  add_library(tutti_fold_${set} OBJECT core/reduce_loops.cc)
  target_link_libraries(tutti_fold_${set} PRIVATE tutti_internal)
  target_compile_definitions(tutti_fold_${set} PRIVATE TUTTI_FOLD=fold_${set})
  target_compile_options(tutti_fold_${set} PRIVATE ${${set}_flags} -ffp-contract=off)
  list(APPEND objects $<TARGET_OBJECTS:tutti_fold_${set}>)
endforeach()

add_library(tutti_static STATIC EXCLUDE_FROM_ALL ${objects})
target_link_libraries(tutti_static PUBLIC tutti_internal)

add_library(tutti SHARED ${objects})
add_library(tutti::tutti ALIAS tutti)
target_link_libraries(tutti PRIVATE tutti_internal)
target_link_options(tutti PRIVATE LINKER:--exclude-libs,ALL LINKER:--no-undefined)
target_compile_features(tutti INTERFACE cxx_std_17)
target_include_directories(tutti INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:include>)
set_target_properties(tutti PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR} LINKER_LANGUAGE CXX)

include(GNUInstallDirs)
install(TARGETS tutti EXPORT tutti)
install(DIRECTORY include/tutti TYPE INCLUDE)
install(EXPORT tutti NAMESPACE tutti:: FILE tuttiConfig.cmake DESTINATION ${CMAKE_INSTALL_LIBDIR}/cmake/tutti)
