sluice_library(cmdq USES sluice_support sluice_yaml)

# The executor's kernels. Without traps or errno, rounding and square roots vectorize.
set_source_files_properties(elements.cpp execute_product.cpp execute_vector.cpp PROPERTIES
  COMPILE_OPTIONS "-O3;-fno-trapping-math;-fno-math-errno" SKIP_UNITY_BUILD_INCLUSION ON)
sluice_embed(sluice_cmdq report.html report.js)
