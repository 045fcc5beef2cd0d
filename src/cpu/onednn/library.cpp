#include "cpu/library.h"

#include <algorithm>

#include "cpu/onednn/primitive.h"
#include "runtime/library_layouts.h"
#include "support/error.h"

namespace sluice::cpu {
namespace {

class OneDnn : public runtime::Library {
 public:
  bool takes(const graph::Node& node) const override {
    if (node.type.dtype != DType::kFloat32 || runtime::has_empty_operand(node)) return false;
    const auto* window = std::get_if<graph::Window>(&node.attributes);
    if (!window) return node.op == graph::Op::kMatMul;
    return window->kernel.size() <= 3 && std::ranges::min(window->pad_before) >= 0 &&
           std::ranges::min(window->pad_after) >= 0;
  }

  bool fuses(const graph::Node& node, loop::Epilogue) const override {
    return node.op != graph::Op::kConvTranspose;
  }

  runtime::Routine prepare(const runtime::Call& call) override try {
    const auto cache = call.is_constant[1] ? packed_ : nullptr;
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
