file(GLOB sources CONFIGURE_DEPENDS *.cpp)
sluice_library(agent SOURCES ${sources} USES sluice_share_tools)
add_subdirectory(kubernetes)
