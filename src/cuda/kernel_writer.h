#pragma once

#include "runtime/source_writer.h"

namespace sluice::cuda {

// What all of CUDA's code generators write alike. The body may use `block`, `thread` and `failed`.
class KernelWriter : public runtime::SourceWriter {
 public:
  static constexpr int kWordElements = 8;  // Of tiles.cuh.

  // An axis of an expression.
  struct Axis {
    int var;
    graph::Size extent;
  };

  using SourceWriter::SourceWriter;

  // Nothing before it may load or store.
  void await_last_kernel() { line("if (!await_last_kernel()) return;"); }
  // Starts a lambda, for close_function().
  void open_function(const std::string& name, std::string_view parameters);
  void close_function() { close(";"); }

  // The values of `count` neighbours along an axis, whose variable then counts such groups. Those
  // past its end are zero.
  static std::vector<loop::Expr> neighbours(loop::Expr element, const Axis& along, int count);
  // Loads whatever the roots read side by side with one instruction for up to 16 bytes.
  void load_together(std::span<const loop::Expr> roots);

  // Writes a source of tiles.cuh, of `words` words at a time. `given` names its given(i).
  void write_source(const std::string& name, loop::Expr element, int line_var, const Axis& along,
                    int words = 1, const std::function<std::string(int64_t)>& given = nullptr);
  // Writes name(row, group, sums), which does the stores for a group of `lanes` neighbours, a
  // number that divides the axis. The given(i) of a lane is sums[i * pitch + lane].
  void write_stores(const std::string& name, std::span<const loop::Store> stores, int row_var,
                    const Axis& along, int lanes, int64_t pitch = 0);

  // `attributes` follow the launch bounds. The last parameter is the number of the first block.
  runtime::KernelCode finish_kernel(bool wide, int threads, int blocks_per_multiprocessor = 1,
                                    std::string_view attributes = "");

 private:
  // Of a load, or of the one that a choice among loads takes.
  std::string address_of(loop::Expr element);
};

// The ops under `roots` that have short forms, and whose small errors can reach no value in
// `exact`, and no rounding or test on the way.
std::unordered_set<loop::Expr> approximable(std::span<const loop::Expr> roots,
                                            std::vector<loop::Expr> exact = {});
// The same for a kernel's stores: only those of 16-bit floats can bear such errors.
std::unordered_set<loop::Expr> approximable(std::span<const loop::Store> stores);

}  // namespace sluice::cuda
