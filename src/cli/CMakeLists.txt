find_package(CLI11 REQUIRED)

set(shared_sources main.cpp command.cpp agent.cpp)
add_library(sluice_cli OBJECT ${shared_sources})
target_link_libraries(sluice_cli PUBLIC sluice_agent PRIVATE CLI11::CLI11)

if(SLUICE_COMPILER)
  file(GLOB sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} *.cpp)
  list(REMOVE_ITEM sources ${shared_sources})
  add_executable(sluice ${sources})
  target_link_libraries(sluice PRIVATE sluice_pipeline)
else()
  file(GLOB sources CONFIGURE_DEPENDS doctor.cpp pause.cpp run.cpp top.cpp)
  add_executable(sluice ${sources})
endif()
target_link_libraries(sluice PRIVATE sluice_cli sluice_kubernetes_stub)

# `sluice agent --kubernetes` becomes this program, so that no other command has to load gRPC.
if(TARGET sluice_kubernetes)
  add_executable(sluice-kubernetes)
  target_link_libraries(sluice-kubernetes PRIVATE sluice_cli sluice_kubernetes)
  set_target_properties(sluice-kubernetes PROPERTIES
                        RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/libexec)
  install(TARGETS sluice-kubernetes DESTINATION libexec COMPONENT clusters)
endif()

if(SKBUILD)
  add_executable(sluice_launcher launcher.c)
  target_compile_definitions(sluice_launcher PRIVATE
    SLUICE_PYTHON="python${Python_VERSION_MAJOR}.${Python_VERSION_MINOR}")
  install(PROGRAMS $<TARGET_FILE:sluice_launcher> DESTINATION ${SKBUILD_SCRIPTS_DIR} RENAME sluice
          COMPONENT python EXCLUDE_FROM_ALL)
endif()
