# What needs no CUDA. The command line uses it too.
file(GLOB sources CONFIGURE_DEPENDS *.cpp policy/*.cpp ipc/*.cpp profile/*.cpp rewrite/*.cpp)
sluice_library(share SOURCES ${sources} USES sluice_support sluice_gpu)

file(GLOB sources CONFIGURE_DEPENDS tools/*.cpp)
sluice_library(share_tools SOURCES ${sources} USES sluice_share)

if(NOT SLUICE_HAVE_CUDA OR NOT CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|aarch64)$")
  return()
endif()

# The scheduler itself. It is handed its driver and its clock, so tests link it as it is.
file(GLOB sources CONFIGURE_DEPENDS runtime/*.cpp graphs/*.cpp memory/*.cpp slicing/*.cpp)
sluice_library(share_engine SOURCES ${sources} USES sluice_share sluice_cuda_headers)
target_compile_options(sluice_share_engine PUBLIC -Wno-deprecated-declarations)

file(GLOB sources CONFIGURE_DEPENDS hooks/*.cpp api/*.cpp)
add_library(sluice_preload SHARED ${sources})
set_target_properties(sluice_preload PROPERTIES OUTPUT_NAME sluice EXPORT_NAME share
                      LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
target_link_libraries(sluice_preload PRIVATE sluice_share_engine)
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
