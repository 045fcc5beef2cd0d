sluice_test(onnx USES sluice_pipeline)

# Always compiled, so that it can't rot. docs/onnx.md tells how to run it.
add_library(onnx_fuzz_target OBJECT fuzzer.cpp)
target_link_libraries(onnx_fuzz_target PUBLIC sluice_onnx)
if(SLUICE_SANITIZE MATCHES fuzzer)
  add_executable(onnx_fuzzer)
  target_link_libraries(onnx_fuzzer PRIVATE onnx_fuzz_target -fsanitize=fuzzer)
endif()
