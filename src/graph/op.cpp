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

const OpInfo& info(Op op) { return kOpTable[static_cast<int>(op)]; }

std::optional<Op> parse_op(std::string_view name) {
  const OpInfo* found = std::ranges::find(kOpTable, name, &OpInfo::name);
  if (found == std::end(kOpTable)) return std::nullopt;
  return static_cast<Op>(found - kOpTable);
}

}  // namespace sluice::graph
