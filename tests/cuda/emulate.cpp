// emulate FOLDER [SYMBOL...]
// Runs FOLDER/graph on an emulated H100 with no libraries, and prints its kernels' names. The files
// 0, 1 and so on hold the memory of its inputs and then of its results, and are written back.

#include <cstring>

#include "../graph/parser.h"
#include "emulated_gpu.h"
#include "pipeline/compile.h"

namespace sluice {
namespace {

void emulate(const std::filesystem::path& folder, std::span<const int64_t> symbols) {
  const auto read = [&](const std::string& name) { return read_file(folder / name, 1 << 30); };
  const auto device = std::make_shared<cuda::EmulatedGpu>(false, 0, cuda::Gpu{});
  const CompileOptions options{.environment = {device}, .matmuls = Matmuls::kGenerated};
  const auto graph = [&] { return graph::parse_graph(read("graph")); };
  for (const auto& kernel : explain(graph(), options).kernels) fmt::print("{}\n", kernel.name);

  std::vector<runtime::Memory> tensors(graph().inputs().size());
  for (size_t i = 0; i < tensors.size(); ++i) {
    const std::string bytes = read(std::to_string(i));
    tensors[i] = device->allocate(bytes.size(), nullptr);
    std::memcpy(tensors[i].data, bytes.data(), bytes.size());
  }
  std::ranges::move(compile(graph(), options)->run(tensors, symbols, nullptr),
                    std::back_inserter(tensors));
  for (size_t i = 0; i < tensors.size(); ++i) {
    const std::filesystem::path path = folder / std::to_string(i);
    write_file_atomically(path, {static_cast<char*>(tensors[i].data), file_size(path)});
  }
}

}  // namespace
}  // namespace sluice

int main(int count, char** arguments) try {
  std::vector<int64_t> symbols;
  for (int i = 2; i < count; ++i) symbols.push_back(std::stoll(arguments[i]));
  sluice::emulate(arguments[1], symbols);
  return ::testing::UnitTest::GetInstance()->Failed() ? 1 : 0;
} catch (const std::exception& error) {
  fmt::print(stderr, "{}\n", error.what());
  return 1;
}
