sluice_test(graph USES sluice_graph)
