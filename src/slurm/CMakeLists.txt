# A plugin fits only the release of Slurm that it was built for, so its source is installed too.
install(FILES spank_sluice.c DESTINATION share/sluice COMPONENT clusters)

find_path(SLURM_INCLUDE_DIR slurm/spank.h)
if(NOT SLUICE_CLUSTERS OR NOT SLURM_INCLUDE_DIR)
  message(STATUS "Building without the Slurm plugin")
  return()
endif()

add_library(spank_sluice MODULE spank_sluice.c)
set_target_properties(spank_sluice PROPERTIES PREFIX "")
target_include_directories(spank_sluice SYSTEM PRIVATE ${SLURM_INCLUDE_DIR})
install(TARGETS spank_sluice DESTINATION lib COMPONENT clusters)
