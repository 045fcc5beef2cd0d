sluice_library(stablehlo USES sluice_graph)
