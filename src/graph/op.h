#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "sluice/tensor.h"

namespace sluice::graph {

// ops.def gives the meaning of each.
enum class Op : uint8_t {
#define SLUICE_OP(Name, ...) k##Name,
#include "graph/ops.def"
#undef SLUICE_OP
};

enum class Form : uint8_t {
  kSource,
  kConvert,  // Element-wise, to any dtype.
  kMap,      // Element-wise, within one dtype.
  kCompare,  // Element-wise, to bool.
  kSelect,   // Element-wise, with a bool operand first.
  kView,
  kMove,
  kFold,
  kHost,
  kCompositeMap,  // As kMap, and has a decomposition.
  kComposite,     // Has a decomposition.
};

// The dtypes that an op's result may have. Bool is not a number; bits are bool or integers.
enum class Domain : uint8_t { kAny, kNumber, kFloat, kInteger, kBits };
bool in_domain(DType dtype, Domain domain);

inline constexpr int kMany = 1 << 20;

struct OpInfo {
  std::string_view name;
  Form form;
  int min_operands;
  int max_operands;
  Domain domain;
};

const OpInfo& info(Op op);
std::optional<Op> parse_op(std::string_view name);
inline std::string_view format_as(Op op) { return info(op).name; }

inline bool is_composite(Op op) { return info(op).form >= Form::kCompositeMap; }
inline bool is_view(Op op) { return info(op).form == Form::kView; }
inline bool is_attention_sum(Op op) { return op >= Op::kWeightedSum && op <= Op::kLogSumExp; }
inline bool is_elementwise(Op op) {
  const Form form = info(op).form;
  return (form >= Form::kConvert && form <= Form::kSelect) || form == Form::kCompositeMap;
}

}  // namespace sluice::graph
