#include "graph/attributes.h"

#include <algorithm>
#include <array>
#include <limits>

namespace sluice::graph {
namespace {

constexpr std::array<std::string_view, 6> kReducerNames = {"sum", "prod",   "max",
                                                           "min", "argmax", "argmin"};

}  // namespace

bool Literal::operator==(const Literal& other) const {
  if (tensor.dtype() != other.tensor.dtype() || tensor.shape() != other.tensor.shape())
    return false;
  return tensor.data() == other.tensor.data() ||
         (tensor.nbytes() <= kMostBytesCompared &&
          std::ranges::equal(tensor.bytes(), other.tensor.bytes()));
}

std::string_view format_as(Reducer reducer) {
  return kReducerNames.at(static_cast<size_t>(reducer));
}

std::optional<Reducer> parse_reducer(std::string_view name) {
  const auto found = std::ranges::find(kReducerNames, name);
  if (found == kReducerNames.end()) return std::nullopt;
  return static_cast<Reducer>(found - kReducerNames.begin());
}

Scalar identity_of(Reducer reducer, DType dtype) {
  if (reducer == Reducer::kSum) return 0;
  if (reducer == Reducer::kProd) return 1;
  const bool lowest = reducer == Reducer::kMax || reducer == Reducer::kArgMax;
  return visit_dtype(dtype, [&]<class T>(T) -> Scalar {
    if constexpr (std::is_integral_v<T>) {
      using Limits = std::numeric_limits<T>;
      return static_cast<int64_t>(lowest ? Limits::min() : Limits::max());
    } else {
      return std::numeric_limits<double>::infinity() * (lowest ? -1 : 1);
    }
  });
}

}  // namespace sluice::graph
