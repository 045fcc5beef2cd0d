#include "cpu/library.h"

#include "cpu/direct/matmul.h"
#include "runtime/library_layouts.h"

namespace sluice::cpu {
namespace {

using direct::Matmul;
using runtime::Call;

bool multiplies_bfloat16() {
#ifdef __x86_64__
  return __builtin_cpu_supports("avx512bf16");
#else
  return true;
#endif
}

// The limits are where the two were level on a Xeon with AVX-512. With more rows than these, a
// library's copy of the weights is a small part of its time, and its inner loop is the faster.
bool beats_libraries(const Call& call, const Matmul& matmul) {
  if (matmul.rows() < 4) return false;
  if (call.results[0].dtype == DType::kBFloat16) return !multiplies_bfloat16();
  if (call.op == graph::Op::kConv) return matmul.rows() <= 4096 && matmul.columns() >= 16;
  return matmul.rows() <= 256 && !runtime::MatmulLayout(call).b.is_row_major;
}

class DirectFirst : public runtime::Library {
 public:
  DirectFirst(std::shared_ptr<runtime::Library> other, std::shared_ptr<runtime::Host> host)
      : other_(std::move(other)), host_(std::move(host)) {}

  bool takes(const graph::Node& node) const override { return other_->takes(node); }
  bool reads_row_major_weights() const override { return true; }
  bool allocates_results(const loop::ExternCall& call) const override {
    return other_->allocates_results(call);
  }

  runtime::Routine prepare(const Call& call) override {
    if (!Matmul::covers(call)) return other_->prepare(call);
    const auto matmul = std::make_shared<const Matmul>(call, direct::tile_kernels().front());
    if (!beats_libraries(call, *matmul)) return other_->prepare(call);

    const runtime::TensorSpec scratch{DType::kFloat32, {matmul->scratch_floats()}, {1}};
    return [matmul, scratch, host = host_, result = call.results[0], biased = has_bias(call)](
               auto operands, auto results, auto stream) {
      if (!results[0].data) results[0] = host->allocate(result, stream);
      const auto staged = scratch.sizes[0] ? host->allocate(scratch, stream) : runtime::Memory();
      matmul->run(operands[0].data, operands[1].data, biased ? operands[2].data : nullptr,
                  results[0].data, static_cast<float*>(staged.data));
    };
  }

 private:
  std::shared_ptr<runtime::Library> other_;
  std::shared_ptr<runtime::Host> host_;
};

}  // namespace

std::shared_ptr<runtime::Library> with_direct_matmuls(std::shared_ptr<runtime::Library> other,
                                                      std::shared_ptr<runtime::Host> host) {
  if (direct::tile_kernels().empty()) return other;
  return std::make_shared<DirectFirst>(std::move(other), std::move(host));
}

}  // namespace sluice::cpu
