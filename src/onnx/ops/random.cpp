// The host draws standard numbers, and the graph shapes them.

#include "onnx/host_ops.h"
#include "onnx/ops/common.h"

namespace sluice::onnx {
namespace {

Value draw(const Call& call, std::string_view distribution, const Shape& shape) {
  if (!call.host().allowed()) fail<UnsupportedError>("random numbers need the host to draw them");
  const double given = call.real("seed", 0);
  if (!(std::abs(given) < 0x1p62)) fail("its seed is {}", given);
  const int64_t seed = call.has("seed") ? static_cast<int64_t>(given) & UINT32_MAX : kNoSeed;
  return call.host().call(distribution, {}, joined({seed}, shape), {{DType::kFloat32, shape}})[0];
}

DType drawn_dtype(const Call& call, DType otherwise) {
  return call.has("dtype") ? element_type(call.integer("dtype")).dtype : otherwise;
}

Value normal_numbers(const Call& call, const Shape& shape) {
  return draw(call, "normal", shape) * call.real("scale", 1) + call.real("mean", 0);
}

Value uniform_numbers(const Call& call, const Shape& shape) {
  const double low = call.real("low", 0);
  return draw(call, "uniform", shape) * (call.real("high", 1) - low) + low;
}

template <Value (*kNumbers)(const Call&, const Shape&)>
Value random_of_shape(Call& call) {
  return cast(kNumbers(call, to_shape(call.integers("shape"))), drawn_dtype(call, DType::kFloat32));
}

template <Value (*kNumbers)(const Call&, const Shape&)>
Value random_like(Call& call) {
  return cast(kNumbers(call, call[0].shape()), drawn_dtype(call, call[0].dtype()));
}

Value convert_bernoulli(Call& call) {
  const Value odds = widen(call[0]);
  return cast(lt(cast(draw(call, "uniform", odds.shape()), odds.dtype()), odds),
              drawn_dtype(call, call[0].dtype()));
}

// A sample's class is the count of those whose running total it reaches.
Value convert_multinomial(Call& call) {
  const Value logits = cast(call.ranked(0, 2, 2), DType::kFloat64);
  const Value totals = unsqueeze(scan(Reducer::kSum, softmax(logits, 1), 1), 1);
  const Value drawn = draw(call, "uniform", {logits.size(0), call.integer("sample_size", 1), 1});
  const Value classes = sum(as_index(le(totals, cast(drawn, DType::kFloat64))), {2}, false);
  return cast(minimum(classes, logits.size(1) - 1), drawn_dtype(call, DType::kInt32));
}

}  // namespace

OpFamily random_ops() {
  return {"Random",
          {
              {"Bernoulli", convert_bernoulli},
              {"Multinomial", convert_multinomial},
              {"RandomNormal", random_of_shape<normal_numbers>},
              {"RandomNormalLike", random_like<normal_numbers>},
              {"RandomUniform", random_of_shape<uniform_numbers>},
              {"RandomUniformLike", random_like<uniform_numbers>},
          }};
}

}  // namespace sluice::onnx
