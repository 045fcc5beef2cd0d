sluice_library(cmdq_simulator USES sluice_cmdq_format sluice_graph)

# The executor's kernels. Without traps or errno, rounding and square roots vectorize.
set_source_files_properties(execute_product.cpp execute_vector.cpp PROPERTIES
  COMPILE_OPTIONS "-O3;-fno-trapping-math;-fno-math-errno" SKIP_UNITY_BUILD_INCLUSION ON)
