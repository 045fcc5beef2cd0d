// compile_for_npu MODEL.onnx FOLDER

#include <sluice/npu.h>

#include <iostream>

int main(int argc, char** argv) {
  if (argc != 3) {
    std::cerr << "usage: compile_for_npu MODEL.onnx FOLDER\n";
    return 2;
  }
  try {
    sluice::npu::OfflineCompiler::compile(argv[1], "edge", "fp32").save(argv[2]);
  } catch (const sluice::Error& error) {
    std::cerr << error.what() << "\n";
    return 1;
  }
}
