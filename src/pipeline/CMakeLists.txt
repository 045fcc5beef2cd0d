sluice_library(pipeline USES sluice_graph sluice_onnx sluice_loop sluice_runtime sluice_cuda
                             sluice_cpu sluice_cmdq sluice_npu sluice_stablehlo)

# The public C++ API as one shared library.
add_library(sluice_api SHARED $<TARGET_OBJECTS:sluice_pipeline> $<TARGET_OBJECTS:sluice_support>)
set_target_properties(sluice_api PROPERTIES
  EXPORT_NAME sluice SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
target_link_libraries(sluice_api PRIVATE sluice_pipeline)
target_compile_features(sluice_api INTERFACE cxx_std_20)
