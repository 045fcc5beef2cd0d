#include "graph/op.h"

#include <algorithm>
#include <iterator>

namespace sluice::graph {
namespace {

constexpr OpInfo kOpTable[] = {
#define SLUICE_OP(Name, name, form, fewest, most, domain, ...) \
  {name, Form::form, fewest, most, Domain::domain},
#include "graph/ops.def"
#undef SLUICE_OP
};

}  // namespace

bool in_domain(DType dtype, Domain domain) {
  switch (domain) {
    case Domain::kNumber: return dtype != DType::kBool;
    case Domain::kFloat: return is_floating(dtype);
    case Domain::kInteger: return is_integer(dtype);
    case Domain::kBits: return !is_floating(dtype);
    case Domain::kAny: break;
  }
  return true;
}

const OpInfo& info(Op op) { return kOpTable[static_cast<int>(op)]; }

std::optional<Op> parse_op(std::string_view name) {
  const OpInfo* found = std::ranges::find(kOpTable, name, &OpInfo::name);
  if (found == std::end(kOpTable)) return std::nullopt;
  return static_cast<Op>(found - kOpTable);
}

}  // namespace sluice::graph
