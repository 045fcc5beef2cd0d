sluice_test(graph USES sluice_graph)
target_sources(graph_test PRIVATE parser.cpp)
target_compile_definitions(graph_test PRIVATE SLUICE_PASS_CASES="${CMAKE_CURRENT_SOURCE_DIR}/passes")
