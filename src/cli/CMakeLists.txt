find_package(CLI11 REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(sluice ${sources})
target_link_libraries(sluice PRIVATE sluice_pipeline sluice_share_tools CLI11::CLI11)

if(SKBUILD)
  add_executable(sluice_launcher launcher.c)
  target_compile_definitions(sluice_launcher PRIVATE
    SLUICE_PYTHON="python${Python_VERSION_MAJOR}.${Python_VERSION_MINOR}")
  install(PROGRAMS $<TARGET_FILE:sluice_launcher> DESTINATION ${SKBUILD_SCRIPTS_DIR} RENAME sluice
          COMPONENT python EXCLUDE_FROM_ALL)
endif()
