#pragma once

#include <fmt/format.h>

#include <array>
#include <functional>
#include <string>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "runtime/device.h"

// What the CPU's and the GPU's code generators share. Each lays out its own loops, and leaves the
// statements inside them to a SourceWriter.
namespace sluice::runtime {

// The types that the statements use, and the functions that they call: types.hpp and ops.hpp.
std::string_view types_prelude();
std::string_view ops_prelude();

// The C++ type of an element in memory, and of one in a register.
std::string_view storage_type(DType dtype);
std::string_view value_type(DType dtype);

// One run of a kernel's inner loops.
struct Pass {
  std::vector<loop::Expr> reductions;  // Or the scan.
  std::vector<const loop::Store*> stores;
  std::vector<loop::Expr> saved;     // For later passes.
  std::vector<loop::Expr> restored;  // From earlier ones.

  // What it computes from.
  std::vector<loop::Expr> roots() const;
};

// A value that two passes need is computed by each, unless `worth_saving` says otherwise.
std::vector<Pass> plan_passes(const loop::Kernel& kernel,
                              const std::function<bool(loop::Expr)>& worth_saving);
// The stores that are in no pass: those that don't depend on the inner loops.
std::vector<const loop::Store*> outer_stores(const loop::Kernel& kernel);

// Writes a kernel's body. Each value is computed once, in the outermost block that can.
// Indices have the type `Index`, and a bad one sets the int `failed`.
class SourceWriter {
 public:
  explicit SourceWriter(const loop::Kernel& kernel);

  template <class... Args>
  void line(fmt::format_string<Args...> text, Args&&... args) {
    append(depth(), fmt::format(text, std::forward<Args>(args)...));
  }
  // Starts the block "HEADER {". Lines before the last are pragmas.
  void open(std::string header);
  void close(std::string_view after = "");

  // Until the current block closes, these are known by these names.
  void name_variable(int var, std::string name);
  void define_variable(int var, const std::string& name, const std::string& formula);
  void name_value(loop::Expr expr, std::string name);
  // For each given(i) under the roots.
  void name_given(std::span<const loop::Expr> roots,
                  const std::function<std::string(int64_t)>& name);
  bool is_named(loop::Expr expr) const { return values_.contains(expr); }
  std::string fresh_name(std::string_view stem) { return fmt::format("{}{}", stem, names_++); }

  std::string value(loop::Expr expr);
  // As a store wants it: a store rounds by itself.
  std::string unrounded_value(loop::Expr expr);
  std::string index(const loop::Index& index);
  std::string size(const graph::Size& size);
  std::string address(const loop::Buffer& buffer, const loop::Index& index);

  // These may call fast_NAME in place of op_NAME.
  void approximate(std::unordered_set<loop::Expr> exprs) { approximated_ = std::move(exprs); }
  // Floats, and where a part of a concatenation starts, become arguments among the sizes. Kernels
  // that differ only in those are then one kernel.
  void pass_scalars() { passes_scalars_ = true; }
  bool checks_indices() const { return checks_indices_; }
  // Of the pointer to buffer i, such as "const f32*".
  std::string pointer_type(size_t i) const;
  const std::vector<const loop::Buffer*>& buffers() const { return buffers_; }
  const graph::Shape& sizes() const { return sizes_; }

  // The whole function: "HEAD NAME(PARAMETERS) {", `prologue` and the body.
  KernelCode finish(std::string_view head, std::string_view parameters, std::string_view prologue);

 private:
  struct Name {
    std::string text;
    int depth = 0;
    std::string unrounded;
  };
  struct Block {
    std::string header;
    std::string text;
    std::vector<loop::Expr> named;
  };

  int depth() const { return static_cast<int>(blocks_.size()) - 1; }
  void append(int depth, std::string_view line);
  std::string argument(const graph::Size& size);
  std::string constant(loop::Expr expr);
  const Name& emit(loop::Expr expr);
  std::string formula(loop::Expr expr);
  std::string application(loop::Expr expr);

  const loop::Kernel& kernel_;
  std::vector<const loop::Buffer*> buffers_;
  graph::Shape sizes_;
  std::vector<Block> blocks_{1};
  std::array<Name, 64> variables_;
  std::unordered_map<loop::Expr, Name> values_;
  std::unordered_set<loop::Expr> approximated_;
  int names_ = 0;
  bool checks_indices_ = false;
  bool passes_scalars_ = false;
};

}  // namespace sluice::runtime
