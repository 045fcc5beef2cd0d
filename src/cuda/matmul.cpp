#include "cuda/matmul.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <bit>

#include "cuda/kernel_writer.h"
#include "graph/contractions.h"
#include "loop/contraction.h"
#include "support/rounding.h"

namespace sluice::cuda {
namespace {

using graph::Size;
using loop::Contraction;
using loop::Expr;
using loop::kDepthVar;

constexpr int kTotalsPadding = 8;  // As in matmul.cuh.

// How the largest tensor that a factor reads lies in memory.
struct Storage {
  bool runs_along_depth = true;
  int64_t bits = 16;  // For each of the factor's elements.
};

Storage storage_of(Expr factor, int outer_var, std::span<const int64_t> hints) {
  Storage storage;
  Expr largest = nullptr;
  int64_t most_bytes = 0;
  for (const Expr expr : loop::post_order(factor)) {
    if (!expr->buffer || !(expr->vars & loop::var_bit(kDepthVar))) continue;
    const int64_t bytes =
        graph::product(expr->buffer->layout.sizes).evaluate(hints) * size_of(expr->dtype);
    if (bytes <= most_bytes) continue;
    most_bytes = bytes;
    largest = expr;
  }
  if (!largest) return storage;

  // Over many elements, since packed ones share their addresses.
  const auto bits_along = [&](int var) {
    constexpr int64_t kElements = 16;
    const std::unordered_map<int, loop::Index> spaced = {
        {var, loop::Index::variable(var, 2) * kElements}};
    const int64_t step = loop::Rewriter(spaced)(largest->index).step(var, hints);
    return std::abs(step) * 8 * static_cast<int64_t>(size_of(largest->dtype)) / kElements;
  };
  const int64_t along_depth = bits_along(kDepthVar), across = bits_along(outer_var);
  storage.runs_along_depth = across == 0 || along_depth <= across;
  storage.bits = std::max<int64_t>(storage.runs_along_depth ? along_depth : across, 1);
  return storage;
}

// What a block computes. Its columns are those of each of the right factors.
struct BlockShape {
  int rows, columns, depth;  // With no depth it has no tiles, and streams its factors.
  int warps_down, warps_across;
  int stages;
};

// From the most efficient to the one that makes the most blocks.
constexpr BlockShape kBlockShapes[] = {
    {128, 128, 32, 2, 4, 4}, {64, 64, 64, 2, 2, 4}, {32, 32, 128, 2, 2, 4}, {16, 32, 128, 1, 2, 5}};

class MatmulGenerator {
 public:
  MatmulGenerator(const loop::Kernel& kernel, std::span<const int64_t> hints, const Gpu& gpu)
      : matmul_(kernel),
        hints_(hints),
        gpu_(gpu),
        out_(kernel),
        type_(runtime::storage_type(matmul_.left->dtype)),
        count_(static_cast<int>(matmul_.rights.size())),
        left_(storage_of(matmul_.left, Contraction::kRow, hints)),
        right_(storage_of(matmul_.rights[0], Contraction::kColumn, hints)) {
    left_.runs_along_depth |= has_few_rows() || !matmul_.row_sums.empty();
    shape_ = tiled_shape();
    if (has_few_rows() && right_.runs_along_depth) {
      shape_ = shape_for_few_rows();
    } else if (shape_.rows < 64 && left_.runs_along_depth && right_.runs_along_depth) {
      shape_ = shape_for_a_small_result();
    }
  }

  runtime::KernelCode run(bool wide) {
    const Size down = ceil_div(matmul_.rows, shape_.rows);
    const Size across = ceil_div(matmul_.columns, shape_.columns);
    // Neighbouring blocks share their columns, which are the weights.
    out_.line("const Index first_row = rem<Index>(block, {}) * {};", out_.size(down), shape_.rows);
    out_.line("const Index first_column = rem<Index>(quot<Index>(block, {}), {}) * {};",
              out_.size(down), out_.size(across), shape_.columns);
    out_.define_variable(Contraction::kBatch, "batch",
                         fmt::format("quot<Index>(block, {})", out_.size(down * across)));
    out_.await_last_kernel();
    write_row_sums();
    const int64_t shared_bytes = streams() ? multiply_streams() : multiply_tiles();
    finish();

    runtime::KernelCode code = out_.finish_kernel(wide, threads(), blocks_per_multiprocessor());
    code.tasks = matmul_.batches * down * across;
    code.shared_bytes = static_cast<int>(shared_bytes);
    return code;
  }

 private:
  int64_t hint(const Size& size) const { return std::max<int64_t>(size.evaluate(hints_), 1); }
  int threads() const { return 32 * shape_.warps_down * shape_.warps_across; }
  int totals_pitch(const BlockShape& shape) const {
    return count_ * shape.columns + kTotalsPadding;
  }
  bool has_few_rows() const {
    return matmul_.rows.constant().value_or(INT64_MAX) <= graph::kFewRows;
  }
  bool streams() const { return shape_.depth == 0; }

  // Left to itself, ptxas aims at 32 registers, and keeps only two loads of weights in flight.
  int blocks_per_multiprocessor() const { return streams() && has_few_rows() ? 2 : 1; }

  int64_t blocks_of(int rows, int columns) const {
    return hint(matmul_.batches) * ceil_div(hint(matmul_.rows), rows) *
           ceil_div(hint(matmul_.columns), columns);
  }

  // More columns spare work on the left factor, as long as each multiprocessor has two blocks.
  BlockShape shape_for_few_rows() const {
    const int rows = hint(matmul_.rows) <= 8 ? 8 : 16;
    int columns = count_ == 1 ? 32 : count_ == 2 ? 16 : 8;
    while (columns > 8 && 10 * blocks_of(rows, columns) < 19 * gpu_.multiprocessors) columns /= 2;
    return {rows, columns, 0, 1, streaming_warps()};
  }

  int streaming_warps() const {
    return static_cast<int>(
        std::bit_floor<uint64_t>(std::clamp<int64_t>(hint(matmul_.depth) / 64, 1, 8)));
  }
  int64_t streaming_bytes(const BlockShape& shape) const {
    return int64_t{4} * shape.warps_across * shape.rows * totals_pitch(shape);
  }

  // The one with which the busiest multiprocessor reads the least.
  BlockShape shape_for_a_small_result() const {
    constexpr int kMostSums = 32 * 48;
    const auto lines_read = [&](const BlockShape& shape) {
      return ceil_div(blocks_of(shape.rows, shape.columns), gpu_.multiprocessors) *
             (shape.rows + count_ * shape.columns);
    };
    BlockShape best{32, 8, 0, 1, streaming_warps()};
    for (BlockShape shape = best; shape.rows <= 64; shape.rows *= 2) {
      for (shape.columns = 8; shape.rows * shape.columns * count_ <= kMostSums;
           shape.columns += 8) {
        if (lines_read(shape) < lines_read(best) && streaming_bytes(shape) <= gpu_.shared_bytes())
          best = shape;
      }
    }
    return best;
  }

  BlockShape tiled_shape() const {
    constexpr int kMostSums = 128 * 128, kBytesForRowSums = 2 << 10;
    BlockShape chosen{};
    for (BlockShape shape : kBlockShapes) {
      if (shape.rows * shape.columns * count_ > kMostSums) continue;
      while (tiled_bytes(shape) + kBytesForRowSums > gpu_.shared_bytes()) --shape.stages;
      chosen = shape;
      const bool is_mostly_empty = 2 * hint(matmul_.rows) <= shape.rows;
      if (!is_mostly_empty && 4 * blocks_of(shape.rows, shape.columns) >= 3 * gpu_.multiprocessors)
        break;
    }
    return chosen;
  }

  // Of a factor's tile: its lines, and the words in each.
  static std::pair<int, int> tile_of(const Storage& factor, int outer, int depth) {
    return factor.runs_along_depth ? std::pair(outer, depth / 8) : std::pair(depth, outer / 8);
  }
  static int words_in(std::pair<int, int> tile) { return tile.first * (tile.second + 1); }
  int stage_words(const BlockShape& shape) const {
    return words_in(tile_of(left_, shape.rows, shape.depth)) +
           words_in(tile_of(right_, count_ * shape.columns, shape.depth));
  }
  int64_t tiled_bytes(const BlockShape& shape) const {
    return std::max(16 * shape.stages * stage_words(shape), 4 * shape.rows * totals_pitch(shape));
  }

  // There are row sums only if one block has all the rows.
  static std::string row_sum(int64_t number) { return fmt::format("row_sum{}[line]", number); }

  void write_row_sums() {
    for (size_t i = 0; i < matmul_.row_sums.size(); ++i) {
      const auto& [term, length] = matmul_.row_sums[i];
      out_.line("__shared__ f32 row_sum{}[{}];", i, std::bit_ceil<uint64_t>(hint(matmul_.rows)));
      out_.open_function(fmt::format("term{}", i), "Index line, Index word");
      out_.name_variable(Contraction::kRow, "line");
      out_.name_variable(kDepthVar, "word");
      const std::vector<Expr> lanes = KernelWriter::neighbours(term, {kDepthVar, length}, 8);
      out_.name_given(lanes, row_sum);
      out_.load_together(lanes);
      std::vector<std::string> values;
      values.reserve(lanes.size());
      for (const Expr lane : lanes) values.push_back(out_.value(lane));
      out_.line("return {};", fmt::join(values, " + "));
      out_.close_function();
    }
    out_.open_function("prepare", "");
    for (size_t i = 0; i < matmul_.row_sums.size(); ++i) {
      out_.line("sum_rows<{0}>(row_sum{1}, Index({2}), Index({3}), term{1});", threads(), i,
                out_.size(matmul_.rows), out_.size(ceil_div(matmul_.row_sums[i].length, 8)));
    }
    out_.close_function();
  }

  // These two give the bytes of shared memory that they need.
  int64_t multiply_streams() {
    // A thread loads 16 bytes at a time, however narrow the weights are.
    int words = static_cast<int>(std::bit_floor<uint64_t>(
        std::clamp<int64_t>(16 / right_.bits, 1, shape_.rows > 16 ? 2 : 4)));
    while (words > 1 && !loop::exact_quotient(matmul_.depth, 8 * words)) words /= 2;
    const Size steps = ceil_div(matmul_.depth, 8 * words);
    const int warps = shape_.warps_across, columns = count_ * shape_.columns;
    // What the registers hold. Two bands of rows need some too.
    const int steps_in_flight = has_few_rows()
                                    ? (shape_.rows == 8 && words == 1 ? 128 : 64) / columns
                                    : 256 / (shape_.rows + columns);
    const int64_t ahead =
        std::clamp<int64_t>(steps_in_flight / words, 1, ceil_div(hint(steps), 4 * warps));

    const KernelWriter::Axis depth{kDepthVar, matmul_.depth};
    out_.write_source("left", matmul_.left, Contraction::kRow, depth, words, row_sum);
    for (int i = 0; i < count_; ++i) {
      out_.write_source(fmt::format("right{}", i), matmul_.rights[i], Contraction::kColumn, depth,
                        words);
    }
    out_.open_function("read_left", "Index row, Index step");
    out_.line("return read_words<{}>(left(least<Index>(first_row + row, {}), step));", words,
              out_.size(matmul_.rows - 1));
    out_.close_function();
    out_.open_function("read_right", "int first, int line, Index step");
    out_.line("const Index column = least<Index>(first_column + first % {} + line, {});",
              shape_.columns, out_.size(matmul_.columns - 1));
    for (int i = count_ - 1; i >= 0; --i) {
      out_.line("{}return read_words<{}>(right{}(column, step));",
                i > 0 ? fmt::format("if (first >= {}) ", i * shape_.columns) : "", words, i);
    }
    out_.close_function();
    out_.line(
        "multiply_streams<{}, {}, {}, {}, {}, {}>(Index({}), prepare, read_left, read_right);",
        type_, warps, shape_.rows, columns, words, ahead, out_.size(steps));
    return streaming_bytes(shape_);
  }

  int64_t multiply_tiles() {
    out_.line("prepare();");
    const KernelWriter::Axis rows{Contraction::kRow, matmul_.rows};
    const KernelWriter::Axis columns{Contraction::kColumn, matmul_.columns};
    write_factor("left", matmul_.left, left_, rows);
    for (int i = 0; i < count_; ++i)
      write_factor(fmt::format("right{}", i), matmul_.rights[i], right_, columns);

    const auto name_tiles = [&] {
      const auto left = tile_of(left_, shape_.rows, shape_.depth);
      out_.line("const Tile<{}> a{{dynamic_shared_memory() + stage * {}}};", left.second,
                stage_words(shape_));
      out_.line("const Tile<{}> b{{a.start + {}}};",
                tile_of(right_, count_ * shape_.columns, shape_.depth).second, words_in(left));
    };
    out_.open_function("load_tiles", "int stage, Index step");
    name_tiles();
    fill("a", "left", left_, shape_.rows, "first_row", rows.extent);
    for (int i = 0; i < count_; ++i) {
      const int first = i * shape_.columns;
      fill(right_.runs_along_depth ? fmt::format("from_line(b, {})", first)
                                   : fmt::format("from_line(b, 0, {})", first / 8),
           fmt::format("right{}", i), right_, shape_.columns, "first_column", columns.extent);
    }
    out_.close_function();
    out_.open_function("add_product",
                       fmt::format("Sums<{}, {}>& sums, int stage, int row, int column",
                                   shape_.rows / shape_.warps_down,
                                   count_ * shape_.columns / shape_.warps_across));
    name_tiles();
    out_.line("multiply<{}, {}>(sums, {}, {}, row, column);", type_, shape_.depth,
              left_.runs_along_depth ? "a" : "transposed(a)",
              right_.runs_along_depth ? "b" : "transposed(b)");
    out_.close_function();
    out_.line("multiply_tiles<{}, {}, {}, {}, {}>(Index({}), load_tiles, add_product);",
              shape_.warps_down, shape_.warps_across, shape_.rows, count_ * shape_.columns,
              shape_.stages, out_.size(ceil_div(matmul_.depth, shape_.depth)));
    return tiled_bytes(shape_);
  }

  void write_factor(const std::string& name, Expr element, const Storage& storage,
                    const KernelWriter::Axis& outer) {
    if (storage.runs_along_depth)
      return out_.write_source(name, element, outer.var, {kDepthVar, matmul_.depth}, 1, row_sum);
    out_.write_source(name, element, kDepthVar, outer);
  }

  void fill(const std::string& tile, const std::string& source, const Storage& storage, int outer,
            const std::string& first, const Size& extent) {
    const auto [lines, words] = tile_of(storage, outer, shape_.depth);
    const std::string bounds =
        storage.runs_along_depth
            ? fmt::format("{}, {}, step * {}, {}", first, out_.size(extent), words,
                          out_.size(ceil_div(matmul_.depth, 8)))
            : fmt::format("step * {}, {}, {} / 8, {}", lines, out_.size(matmul_.depth), first,
                          out_.size(ceil_div(extent, 8)));
    out_.line("fill<{}, {}, {}, Index>({}, {}, {});", threads(), lines, words, tile, source,
              bounds);
  }

  void finish() {
    const int rows = has_few_rows() ? static_cast<int>(hint(matmul_.rows)) : shape_.rows;
    int lanes = 8;
    while (lanes > 1 && (!loop::exact_quotient(matmul_.columns, lanes) ||
                         rows * shape_.columns < lanes * threads())) {
      lanes /= 2;
    }
    out_.write_stores("finish", matmul_.stores, Contraction::kRow,
                      {Contraction::kColumn, matmul_.columns}, lanes, shape_.columns);
    out_.line("finish_totals<{}, {}, {}, {}, {}, Index>(first_row, {}, first_column, {}, finish);",
              threads(), rows, shape_.columns, totals_pitch(shape_), lanes, out_.size(matmul_.rows),
              out_.size(matmul_.columns));
  }

  const Contraction matmul_;
  std::span<const int64_t> hints_;
  Gpu gpu_;
  KernelWriter out_;
  std::string_view type_;
  int count_;  // Of right factors.
  Storage left_, right_;
  BlockShape shape_{};
};

}  // namespace

runtime::KernelCode generate_matmul(const loop::Kernel& kernel, std::span<const int64_t> hints,
                                    bool wide, const Gpu& gpu) {
  return MatmulGenerator(kernel, hints, gpu).run(wide);
}

}  // namespace sluice::cuda
