add_library(tutti-nccl SHARED calls.cc group.cc lifecycle.cc premultiply.cu rank.cc status.cc unsupported.cc)
add_library(tutti::nccl ALIAS tutti-nccl)
target_include_directories(tutti-nccl SYSTEM PRIVATE ${NCCL_INCLUDE_DIR})
target_link_libraries(tutti-nccl PRIVATE tutti CUDA::cudart_static)
target_compile_options(tutti-nccl PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr>)
target_link_options(tutti-nccl PRIVATE LINKER:--version-script,${CMAKE_CURRENT_SOURCE_DIR}/exports.map
                    LINKER:--no-undefined LINKER:-Bsymbolic)
set_target_properties(tutti-nccl PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR}
                      EXPORT_NAME nccl INSTALL_RPATH $ORIGIN)
install(TARGETS tutti-nccl EXPORT tutti)
