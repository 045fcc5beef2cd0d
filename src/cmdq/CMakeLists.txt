sluice_library(cmdq USES sluice_support sluice_yaml)
