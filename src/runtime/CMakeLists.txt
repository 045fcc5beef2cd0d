sluice_library(runtime USES sluice_loop)
