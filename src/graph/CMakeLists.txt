sluice_library(graph USES sluice_support)

# Folding and calibration run whole models through these.
file(GLOB hot_sources CONFIGURE_DEPENDS eval/*.cpp)
set_source_files_properties(${hot_sources} PROPERTIES COMPILE_OPTIONS "-O3;-fno-math-errno")
