sluice_library(npu USES sluice_graph sluice_cmdq sluice_yaml)

# These touch every weight and every calibrated value.
set_source_files_properties(quantize/constant_pool.cpp quantize/calibration.cpp
  quantize/rounding.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON
  COMPILE_OPTIONS "-O3;-fno-math-errno;-fno-trapping-math;-ffp-contract=off")

# They use namespace graph, which must not leak into other files.
set_source_files_properties(import/legalize.cpp import/windows.cpp
                            PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
