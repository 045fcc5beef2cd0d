sluice_library(cmdq USES sluice_support)
