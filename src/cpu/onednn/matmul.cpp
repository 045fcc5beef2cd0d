#include <omp.h>

#include <algorithm>

#include "cpu/onednn/primitive.h"
#include "runtime/library_layouts.h"

namespace sluice::cpu::onednn {
namespace {

using runtime::MatmulLayout;

Layout matrix(const runtime::TensorSpec& spec, int64_t rows, int64_t columns,
              MatmulLayout::Matrix lie) {
  using Dims = dnnl::memory::dims;
  return {
      {rows, columns}, type_of(spec), lie.is_row_major ? Dims{lie.pitch, 1} : Dims{1, lie.pitch}};
}

// A primitive plans for as many threads as OpenMP offers while it is made.
class ThreadLimit {
 public:
  explicit ThreadLimit(int threads) { omp_set_num_threads(threads); }
  ThreadLimit(const ThreadLimit&) = delete;
  ~ThreadLimit() { omp_set_num_threads(before_); }

 private:
  int before_ = omp_get_max_threads();
};

}  // namespace

// oneDNN's own batches are fast only in a few layouts, so this loops over single matmuls. With
// enough of them, each thread takes whole ones.
runtime::Routine prepare_matmul(const runtime::Call& call, std::shared_ptr<PackedWeights> cache) {
  const MatmulLayout layout(call);
  auto starts = layout.starts();
  const bool packs = cache && std::ranges::all_of(starts, [](auto start) { return start.b == 0; });
  const bool deals_out = starts.size() > 1 && std::ssize(starts) >= omp_get_max_threads();
  const ThreadLimit limit(deals_out ? 1 : omp_get_max_threads());

  const Layout b = matrix(call.operands[1], layout.k, layout.n, layout.b);
  const Layout result({layout.m, layout.n}, type_of(call.results[0]), Tag::ab);
  const auto description = describe<dnnl::matmul>(
      attributes_for(call, result), matrix(call.operands[0], layout.m, layout.k, layout.a),
      packs ? Layout({layout.k, layout.n}, type_of(call.operands[1]), Tag::any) : b,
      has_bias(call) ? Layout({1, layout.n}, kFloat, Tag::ab) : Layout(), result);
  auto primitive = std::make_shared<Primitive>(description, call, b, packs ? cache : nullptr);

  return [primitive, starts = std::move(starts), deals_out](auto operands, auto results, auto) {
    const auto multiply = [&](const MatmulLayout::Offsets& start) {
      primitive->run(operands, results[0], start.a, start.b, start.result);
    };
    if (!deals_out) return void(std::ranges::for_each(starts, multiply));

    std::exception_ptr failure;  // It may not leave the parallel region.
#pragma omp parallel for
    for (const MatmulLayout::Offsets& start : starts) {
      try {
        multiply(start);
      } catch (...) {
#pragma omp critical
        failure = std::current_exception();
      }
    }
    if (failure) std::rethrow_exception(failure);
  };
}

}  // namespace sluice::cpu::onednn
