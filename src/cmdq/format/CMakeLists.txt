sluice_library(cmdq_format USES sluice_support sluice_yaml)

# Without traps or errno, rounding vectorizes.
set_source_files_properties(elements.cpp PROPERTIES
  COMPILE_OPTIONS "-O3;-fno-trapping-math;-fno-math-errno" SKIP_UNITY_BUILD_INCLUSION ON)
