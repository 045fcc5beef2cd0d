#pragma once

#include <optional>
#include <string>
#include <unordered_map>
#include <unordered_set>

#include "loop/schedule.h"

namespace sluice::loop {

// Nodes that run as one kernel, over one outer and at most one inner variable. A node that reads
// another's buffer at the index where it is written takes the value and doesn't touch memory.
class FusedGroup {
 public:
  // Has the loops of `anchor`, which is not yet a member.
  FusedGroup(const Program& program, const Target& target, const ComputedBuffer& anchor);

  // Adds a node that comes after the members, or else says why it can't and changes nothing. With
  // `must_share`, the node has to read an element that the group reads too.
  std::optional<std::string> add(const ComputedBuffer& node, bool must_share = false);

  // It stores every member.
  const Kernel& kernel() const { return kernel_; }
  bool has_reduction() const { return !kernel_.inner.empty(); }

 private:
  // The ways in which the node's axes might follow the group's variables, best first.
  std::vector<Indices> placements(const ComputedBuffer& node) const;
  std::optional<std::string> add_at(const ComputedBuffer& node, const Indices& indices,
                                    bool must_share);
  std::optional<std::string> add_attention(const ComputedBuffer& node);
  std::optional<std::string> check_scatters(const ComputedBuffer& node) const;
  std::optional<std::string> check_contraction(const ComputedBuffer& node) const;
  std::optional<std::string> check_limits(const Store& store, std::span<const Expr> added) const;
  std::optional<std::string> check_overwrite(const Store& store, std::span<const Expr> added) const;
  bool is_read_in_inner_loops(const Buffer* buffer) const;

  const Program* program_;
  Target target_;
  Kernel kernel_;
  Index position_;  // The current element's place in memory order, among all that the loops visit.
  std::vector<Indices> member_indices_;
  std::unordered_set<Expr> expressions_;
  std::vector<Expr> loads_;
};

}  // namespace sluice::loop
