find_package(CLI11 REQUIRED)

add_executable(tutti-info info.cc)
if(TUTTI_CUDA)
  target_sources(tutti-info PRIVATE check/check.cc)
endif()
target_link_libraries(tutti-info PRIVATE tutti_static CLI11::CLI11)
install(TARGETS tutti-info)

file(GLOB status_sources CONFIGURE_DEPENDS status/*.cc)
add_executable(tutti-status status.cc ${status_sources})
target_link_libraries(tutti-status PRIVATE tutti_static CLI11::CLI11)
install(TARGETS tutti-status)
