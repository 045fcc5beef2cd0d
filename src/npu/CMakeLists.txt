sluice_library(npu USES sluice_graph sluice_cmdq_simulator sluice_cmdq_reports sluice_yaml)

# These two touch every weight and every calibrated value.
set_source_files_properties(quantize/constant_pool.cpp quantize/calibration.cpp PROPERTIES
                            COMPILE_OPTIONS "-O3;-fno-math-errno;-fno-trapping-math;-ffp-contract=off" SKIP_UNITY_BUILD_INCLUSION ON)

# They use namespace graph, which must not leak into other files.
set_source_files_properties(import/legalize.cpp import/windows.cpp
                            PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
