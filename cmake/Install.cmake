include(CMakePackageConfigHelpers)

set(libraries core proto client)
set(headers core/include/ proto/include/ client/cpp/include/)
set(programs)
if(TDSERVE_BUILD_SERVER)
  list(APPEND libraries server)
  list(APPEND headers server/include/)
  list(APPEND programs tdserve)
endif()
if(TDSERVE_BUILD_TOOLS)
  list(APPEND programs tdctl)
endif()

foreach(program ${programs})
  # Libraries that are installed beside a program come before those that it was built with.
  # Without the first property, CMake would pad the built one's search path with empty entries, which
  # stand for the working directory.
  set_target_properties(${program} PROPERTIES BUILD_WITH_INSTALL_RPATH ON
    INSTALL_RPATH "$ORIGIN/../${CMAKE_INSTALL_LIBDIR}" INSTALL_RPATH_USE_LINK_PATH ON)
  install(TARGETS ${program} COMPONENT programs)
endforeach()

foreach(library ${libraries})
  set_target_properties(tdserve_${library} PROPERTIES EXPORT_NAME ${library})
  install(TARGETS tdserve_${library} EXPORT tdserve COMPONENT sdk
          INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
endforeach()
install(DIRECTORY ${headers} TYPE INCLUDE COMPONENT sdk)
install(DIRECTORY proto/tdserve DESTINATION ${CMAKE_INSTALL_DATADIR}/tdserve/proto COMPONENT sdk)
install(FILES LICENSE TYPE DOC COMPONENT programs)

set(package ${CMAKE_INSTALL_LIBDIR}/cmake/tdserve)
configure_package_config_file(cmake/tdserveConfig.cmake.in tdserveConfig.cmake
                              INSTALL_DESTINATION ${package})
write_basic_package_version_file(tdserveConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(EXPORT tdserve NAMESPACE tdserve:: FILE tdserveTargets.cmake DESTINATION ${package}
        COMPONENT sdk)
install(FILES cmake/PlainLibraries.cmake ${PROJECT_BINARY_DIR}/tdserveConfig.cmake
              ${PROJECT_BINARY_DIR}/tdserveConfigVersion.cmake
        DESTINATION ${package} COMPONENT sdk)
