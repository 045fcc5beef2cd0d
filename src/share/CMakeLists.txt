# The policy and the shared state need no CUDA; the command line uses them too.
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
sluice_library(share SOURCES ${sources} USES sluice_support)

if(NOT SLUICE_HAVE_CUDA OR NOT CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
  return()
endif()

file(GLOB sources CONFIGURE_DEPENDS engine/*.cpp intercept/*.cpp api/*.cpp)
add_library(sluice_preload SHARED ${sources})
set_target_properties(sluice_preload PROPERTIES OUTPUT_NAME sluice EXPORT_NAME share
                      LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
target_link_libraries(sluice_preload PRIVATE sluice_share sluice_cuda_headers)
target_compile_options(sluice_preload PRIVATE -Wno-deprecated-declarations)
target_link_options(sluice_preload PRIVATE
  LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map LINKER:--no-undefined
  LINKER:-z,nodelete)
if(NOT SLUICE_SANITIZE)
  # Loaded first, a shared C++ runtime would displace the newer one that a program may bring.
  target_link_options(sluice_preload PRIVATE -static-libstdc++ -static-libgcc)
endif()

# The name under which Orion-style programs preload it.
add_custom_command(TARGET sluice_preload POST_BUILD
  COMMAND ${CMAKE_COMMAND} -E create_symlink lib/libsluice.so ${PROJECT_BINARY_DIR}/libgpu_scheduler.so)
