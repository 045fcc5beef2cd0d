# `cmake --install` gives the program, the libraries, the headers and a package with the targets
# sluice::sluice and sluice::share. A wheel leaves the component `development` out.

include(CMakePackageConfigHelpers)

set(development COMPONENT development)

install(TARGETS sluice DESTINATION bin)
if(TARGET sluice_preload)
  install(TARGETS sluice_preload EXPORT sluice DESTINATION lib INCLUDES DESTINATION include)
endif()
if(SLUICE_COMPILER)
  install(TARGETS sluice_api EXPORT sluice DESTINATION lib ${development} INCLUDES DESTINATION include)
endif()
if(NOT SLUICE_COMPILER AND NOT TARGET sluice_preload)
  return()
endif()
install(DIRECTORY include/sluice DESTINATION include ${development})
install(EXPORT sluice NAMESPACE sluice:: FILE sluiceConfig.cmake DESTINATION lib/cmake/sluice
        ${development})
write_basic_package_version_file(sluiceConfigVersion.cmake COMPATIBILITY SameMinorVersion)
install(FILES ${PROJECT_BINARY_DIR}/sluiceConfigVersion.cmake DESTINATION lib/cmake/sluice
        ${development})
