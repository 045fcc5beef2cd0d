sluice_library(loop USES sluice_graph)
