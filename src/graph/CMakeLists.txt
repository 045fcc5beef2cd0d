sluice_library(graph USES sluice_support)
