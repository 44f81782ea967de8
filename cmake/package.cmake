# What is installed, and the packages of it. All of it may be moved.

include(CMakePackageConfigHelpers)
install(TARGETS tutti EXPORT tutti)
install(DIRECTORY include/tutti TYPE INCLUDE)
install(FILES LICENSE README.md TYPE DOC)
install(DIRECTORY docs TYPE DOC)

install(EXPORT tutti NAMESPACE tutti:: FILE tuttiConfig.cmake DESTINATION ${CMAKE_INSTALL_LIBDIR}/cmake/tutti)
# find_package is about source, which stays compatible. The soname guards binaries.
write_basic_package_version_file(tuttiConfigVersion.cmake COMPATIBILITY SameMajorVersion)
install(FILES ${PROJECT_BINARY_DIR}/tuttiConfigVersion.cmake DESTINATION ${CMAKE_INSTALL_LIBDIR}/cmake/tutti)

file(RELATIVE_PATH pc_to_prefix ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig ${CMAKE_INSTALL_PREFIX})
configure_file(cmake/tutti.pc.in tutti.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/tutti.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)

if(PROJECT_IS_TOP_LEVEL)
  set(CPACK_GENERATOR DEB TGZ)
  set(CPACK_STRIP_FILES ON)
  set(CPACK_PACKAGE_CONTACT "The tutti developers")
  set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
  set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
  set(CPACK_DEBIAN_PACKAGE_GENERATE_SHLIBS ON)
  include(CPack)
endif()
