add_library(tutti-nccl SHARED calls.cc group.cc lifecycle.cc newer.cc premultiply.cu rank.cc status.cc unsupported.cc)
add_library(tutti::nccl ALIAS tutti-nccl)
target_include_directories(tutti-nccl SYSTEM PRIVATE ${NCCL_INCLUDE_DIR})
target_link_libraries(tutti-nccl PRIVATE tutti CUDA::cudart_static)
target_compile_options(tutti-nccl PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr>)
target_link_options(tutti-nccl PRIVATE LINKER:--version-script,${CMAKE_CURRENT_SOURCE_DIR}/exports.map
                    LINKER:--no-undefined LINKER:-Bsymbolic)

# NCCL has each function under a second name, pnccl..., which profilers call from their wrappers.
set(definition "^([A-Za-z][A-Za-z_* ]* |EXPORT_AS\\(|UNSUPPORTED\\(|WITHOUT_CODE\\([A-Za-z]+, )(nccl[A-Za-z0-9]+)[(),].*")
file(GLOB sources *.cc)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${sources})
foreach(file IN LISTS sources)
  file(STRINGS ${file} functions REGEX "${definition}")
  list(TRANSFORM functions REPLACE "${definition}" "LINKER:--defsym=p\\2=\\2")
  target_link_options(tutti-nccl PRIVATE ${functions})
endforeach()

set_target_properties(tutti-nccl PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR}
                      EXPORT_NAME nccl INSTALL_RPATH $ORIGIN)
install(TARGETS tutti-nccl EXPORT tutti)

# An empty library with NCCL's own soname, which depends on libtutti-nccl. Once it is loaded, it is
# what a program gets that links NCCL or opens it by name.
file(GENERATE OUTPUT alias.cc CONTENT "")
add_library(tutti-nccl-alias SHARED ${CMAKE_CURRENT_BINARY_DIR}/alias.cc)
target_link_libraries(tutti-nccl-alias PRIVATE tutti-nccl)
target_link_options(tutti-nccl-alias PRIVATE LINKER:--no-as-needed)
set_target_properties(tutti-nccl-alias PROPERTIES OUTPUT_NAME nccl SOVERSION 2 INSTALL_RPATH $ORIGIN/..
                      LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib/tutti-nccl)
install(TARGETS tutti-nccl-alias LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR}/tutti-nccl)
