#include "cpu/library.h"

#include <algorithm>

#include "cpu/direct/tiles.h"
#include "cpu/onednn/primitive.h"
#include "graph/cpu_calls.h"
#include "runtime/library_layouts.h"
#include "support/error.h"

namespace sluice::cpu {
namespace {

class OneDnn : public runtime::Library {
 public:
  bool takes(const graph::Node& node) const override {
    const bool has_bytes =
        node.type.dtype == DType::kInt32 && node.operands[0].dtype() == DType::kUInt8;
    if ((node.type.dtype != DType::kFloat32 && !has_bytes) || runtime::has_empty_operand(node))
      return false;
    const auto* window = std::get_if<graph::Window>(&node.attributes);
    if (!window) return node.op == graph::Op::kMatMul;
    return window->kernel.size() <= 3 && std::ranges::min(window->pad_before) >= 0 &&
           std::ranges::min(window->pad_after) >= 0;
  }

  bool fuses(const graph::Node& node, loop::Epilogue epilogue) const override {
    // The tile kernels, which take constant weights, leave a GELU to a generated kernel.
    if (epilogue.activation > loop::Activation::kRelu && !direct::tile_kernels().empty())
      return false;
    return node.op != graph::Op::kConvTranspose && node.type.dtype == DType::kFloat32;
  }

  // Images of floats are left to the graph's own choice.
  bool needs_channels_last(const graph::Node& node) const override {
    return node.type.shape.size() == 3 || node.type.dtype == DType::kInt32;
  }

  runtime::Routine prepare(const runtime::Call& call) override try {
    const auto cache = call.is_constant[1] ? packed_ : nullptr;
    if (auto routine = onednn::prepare_byte_product(call, cache)) return routine;
    if (const auto* callee = std::get_if<graph::Callee>(&call.attributes)) {
      if (callee->name == graph::kPackedMatmul) return onednn::prepare_packed_matmul(call);
      SLUICE_ASSERT(callee->name == graph::kRequantizedConv);
      return onednn::prepare_requantized_conv(call, cache);
    }
    if (auto routine = onednn::prepare_sequence_product(call, cache)) return routine;
    return call.op == graph::Op::kMatMul ? onednn::prepare_matmul(call, cache)
                                         : onednn::prepare_convolution(call, cache);
  } catch (const dnnl::error& error) {
    fail<Error>("oneDNN can't run a {}: {}", call.op, error.what());
  }

 private:
  std::shared_ptr<onednn::PackedWeights> packed_ = std::make_shared<onednn::PackedWeights>();
};

}  // namespace

std::shared_ptr<runtime::Library> open_library() { return std::make_shared<OneDnn>(); }

}  // namespace sluice::cpu
