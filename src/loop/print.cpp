#include "loop/print.h"

#include <algorithm>
#include <unordered_map>

#include <fmt/ranges.h>

#include "support/error.h"

namespace sluice::loop {
namespace {

// A node of either IR, in the form in which it is printed.
struct Entry {
  std::string name;
  std::string kind;
  std::vector<const Buffer*> writes, reads;
  std::string body;
};

std::string to_string(const FixedLayout& layout) {
  const std::string offset = layout.offset == 0 ? "" : fmt::format(", offset={}", layout.offset);
  return fmt::format("FixedLayout({}, size={}, stride={}{})", layout.dtype,
                     graph::to_string(layout.sizes), graph::to_string(layout.strides), offset);
}

std::string loops_text(const Shape& extents, char letter) {
  std::string text;
  for (size_t i = 0; i < extents.size(); ++i) {
    if (extents[i] != 1) text += fmt::format("    for {}{} in 0..{}\n", letter, i, extents[i]);
  }
  return text;
}

class BodyPrinter {
 public:
  std::string print(const Store& store, std::string_view assignment = "=") {
    std::string text;
    for (const Expr expr : post_order(store.inputs())) {
      if (!numbers_.emplace(expr, numbers_.size()).second) continue;
      text += fmt::format("      {} = {}{}\n", name(expr), definition(expr), only_if(expr->guard));
    }
    const std::string how = store.combine ? fmt::format("{}=", *store.combine)  //
                                          : std::string(assignment);
    return text + fmt::format("      {}[{}] {} {}{}\n", store.buffer->name(), show(store.index),
                              how, name(store.value), only_if(store.guard));
  }

 private:
  std::string name(Expr expr) const { return fmt::format("t{}", numbers_.at(expr)); }
  std::string only_if(Expr guard) const { return guard ? " if " + name(guard) : ""; }
  std::string show(const Index& index) const {
    return index.str([this](Expr expr) { return name(expr); });
  }

  std::string definition(Expr expr) const {
    std::vector<std::string> names;
    names.reserve(expr->operands.size());
    for (const Expr operand : expr->operands) names.push_back(name(operand));
    const std::string operands = fmt::to_string(fmt::join(names, ", "));
    const std::string index = show(expr->index);
    switch (expr->kind) {
      case ExprNode::Kind::kConstant:
        if (const double* real = expr->constant.real()) {
          return fmt::format("constant({}, {})", *real, expr->dtype);
        }
        return fmt::format("constant({}, {})", *expr->constant.integer(), expr->dtype);
      case ExprNode::Kind::kIndex: return fmt::format("index({})", index);
      case ExprNode::Kind::kNotNegative: return fmt::format("{} >= 0", index);
      case ExprNode::Kind::kLoad: return fmt::format("load({}, {})", expr->buffer->name(), index);
      case ExprNode::Kind::kChecked: return fmt::format("checked_index({}, {})", operands, index);
      case ExprNode::Kind::kReduce: return fmt::format("reduce({}, {})", expr->op, operands);
      case ExprNode::Kind::kScan: return fmt::format("scan({}, {})", expr->op, operands);
      case ExprNode::Kind::kDot: return fmt::format("dot({}) for k in 0..{}", operands, index);
      case ExprNode::Kind::kAttend:
        return fmt::format("{}({}) for r0 in 0..{}", expr->op, operands, index);
      case ExprNode::Kind::kGiven: return fmt::format("given({})", index);
      case ExprNode::Kind::kApply: break;
    }
    const bool converts = info(expr->op).form == graph::Form::kConvert;
    return converts ? fmt::format("{}({}, {})", expr->op, operands, expr->dtype)
                    : fmt::format("{}({})", expr->op, operands);
  }

  std::unordered_map<Expr, size_t> numbers_;
};

Entry entry_of(const ExternCall* call, std::string name) {
  Entry entry{std::move(name), fmt::format("ExternCall({})", call->name()), writes_of(call),
              reads_of(call)};
  for (const BufferView& operand : call->operands) {
    entry.body += fmt::format("    {} as {}\n", operand.buffer->name(), to_string(operand.layout));
  }
  return entry;
}

Entry entry_of(const ComputedBuffer* node, std::string name) {
  constexpr const char* kKinds[] = {"Pointwise", "Reduction",   "Scan",
                                    "Scatter",   "Contraction", "Attention"};
  std::string assignment = "=";
  if (!node->folded_axes.empty()) {
    assignment = fmt::format("= {} over i{} of", node->fold, fmt::join(node->folded_axes, ", i"));
  }
  return {std::move(name), fmt::format("ComputedBuffer({})", kKinds[static_cast<int>(node->kind)]),
          writes_of(node), reads_of(node),
          loops_text(node->ranges, 'i') + BodyPrinter().print(node->store, assignment)};
}

Entry entry_of(const Kernel& kernel, std::string name) {
  std::vector<std::string> members;
  members.reserve(kernel.nodes.size());
  for (const ComputedBuffer* node : kernel.nodes) members.push_back(node->name());
  Entry entry{std::move(name), fmt::format("FusedKernel({})", fmt::join(members, ", "))};
  entry.body = loops_text(kernel.outer, 'i') + loops_text(kernel.inner, 'r');
  const auto read = [&](const Buffer* buffer) {
    if (buffer && std::ranges::count(entry.reads, buffer) == 0) entry.reads.push_back(buffer);
  };
  for (const Expr expr : kernel.expressions()) read(expr->buffer);
  BodyPrinter printer;
  for (const Store& store : kernel.stores) {
    read(store.buffer->overwrites);
    entry.writes.push_back(store.buffer);
    entry.body += printer.print(store);
  }
  return entry;
}

std::string print_entries(const Program& program, const std::vector<Entry>& entries) {
  std::vector<std::vector<std::string>> users(program.buffers.size());
  std::vector<bool> written(program.buffers.size());
  for (const Entry& entry : entries) {
    for (const Buffer* buffer : entry.reads) users[buffer->id].push_back(entry.name);
    for (const Buffer* buffer : entry.writes) written[buffer->id] = true;
  }
  for (const BufferView& output : program.outputs) users[output.buffer->id].emplace_back("OUTPUT");
  for (const Buffer* input : program.updated_inputs) users[input->id].emplace_back("INPUT");

  std::string text;
  for (const auto& buffer : program.buffers) {
    if (written[buffer->id] || users[buffer->id].empty()) continue;
    text += fmt::format("{}: InputBuffer, {}\n", buffer->name(), to_string(buffer->layout));
  }
  for (const Entry& entry : entries) {
    std::vector<std::string> writes, met, unmet;
    for (const Buffer* buffer : entry.writes) writes.push_back(buffer->name());
    for (const Buffer* read : entry.reads)
      (written[read->id] ? unmet : met).push_back(read->name());
    text += fmt::format(
        "\n{}: {}\n  writes = [{}]\n  met_dependencies = [{}]\n  unmet_dependencies = [{}]\n",
        entry.name, entry.kind, fmt::join(writes, ", "), fmt::join(met, ", "),
        fmt::join(unmet, ", "));
    for (const Buffer* buffer : entry.writes) {
      text += fmt::format("  {0}.layout = {1}\n  {0}.users = [{2}]\n", buffer->name(),
                          to_string(buffer->layout), fmt::join(users[buffer->id], ", "));
    }
    text += "  body:\n" + entry.body;
  }
  return text;
}

template <class Variant>
std::string print_all(const Program& program, const std::vector<Variant>& items, const char* stem) {
  std::vector<Entry> entries;
  for (const Variant& item : items) {
    const std::string name = fmt::format("{}{}", stem, entries.size());
    entries.push_back(std::visit([&](const auto& it) { return entry_of(it, name); }, item));
  }
  return print_entries(program, entries);
}

}  // namespace

std::string ir_before_fusion(const Program& program) {
  return print_all(program, program.operations, "op");
}

std::string ir_after_fusion(const Schedule& schedule) {
  return print_all(*schedule.program, schedule.steps, "step");
}

std::string to_string(const Refusal& refusal) {
  const auto describe = [](const Buffer* buffer) {
    return buffer->origin.empty() ? buffer->name()
                                  : fmt::format("{} ({})", buffer->name(), buffer->origin);
  };
  return fmt::format("{} and {}: {}", describe(refusal.producer), describe(refusal.consumer),
                     refusal.reason);
}

}  // namespace sluice::loop
