#include "cuda/attention.h"

#include <algorithm>

#include "cuda/kernel_writer.h"
#include "loop/attention.h"
#include "support/error.h"
#include "support/rounding.h"

namespace sluice::cuda {
namespace {

using graph::Size;
using loop::Attention;
using loop::Expr;

// Each warp has rows of its own, and all the columns of a tile.
struct AttentionShape {
  int warps, warp_rows, columns;
  int rows() const { return warps * warp_rows; }
};

// From the most efficient to the one that needs the least.
constexpr AttentionShape kAttentionShapes[] = {{4, 32, 64}, {4, 16, 64}, {4, 16, 32},
                                               {4, 16, 16}, {2, 16, 16}, {1, 16, 16}};

// Tensor cores take 16 elements at a time.
int padded_width(const Attention::Operand& operand) { return round_up(operand.width, 16); }

// The block's rows stay in shared memory. Tiles of columns pass through two stages of it.
class AttentionGenerator {
 public:
  AttentionGenerator(const loop::Kernel& kernel, std::span<const int64_t> hints, const Gpu& gpu)
      : attention_(kernel),
        out_(kernel),
        shape_(choose_shape(hints, gpu)),
        tile_(attention_.tile(shape_.rows(), shape_.columns)) {}

  runtime::KernelCode run(bool wide) {
    const Size row_tiles = ceil_div(attention_.rows, shape_.rows());
    out_.await_last_kernel();
    out_.define_variable(Attention::Tile::kRowTile, "row_tile",
                         fmt::format("rem<Index>(block, {})", out_.size(row_tiles)));
    out_.line("const Index first_row = row_tile * {};", shape_.rows());
    out_.line("const int warp_row = warp_number() * {};", shape_.warp_rows);
    out_.define_variable(Attention::kBatch, "batch",
                         fmt::format("rem<Index>(quot<Index>(block, {}), {})", out_.size(row_tiles),
                                     out_.size(attention_.batches)));
    out_.define_variable(
        Attention::kPiece, "piece",
        fmt::format("quot<Index>(block, {})", out_.size(row_tiles * attention_.batches)));
    load_rows();
    write_column_functions();
    for (size_t i = 0; i < attention_.sums.size(); ++i) {
      out_.line("Sums<{}, {}> sum{} = {{}};", shape_.warp_rows,
                padded_width(attention_.by_column[attention_.sums[i].values]), i);
    }
    if (attention_.has_softmax) out_.line("auto softmax = start_softmax<{}>();", shape_.warp_rows);
    walk_columns();
    finish();

    runtime::KernelCode code = out_.finish_kernel(wide, threads());
    code.tasks = attention_.pieces * attention_.batches * row_tiles;
    code.shared_bytes = shared_bytes(shape_);
    return code;
  }

 private:
  int threads() const { return 32 * shape_.warps; }

  static int words_of(std::span<const Attention::Operand> operands, int lines) {
    int words = 0;
    for (const Attention::Operand& operand : operands)
      words += lines * (padded_width(operand) / 8 + 1);
    return words;
  }
  int shared_bytes(const AttentionShape& shape) const {
    return 16 * (words_of(attention_.by_row, shape.rows()) +
                 2 * words_of(attention_.by_column, shape.columns));
  }

  // How many floats each thread holds. Weights take the places of the products.
  int floats_of(const AttentionShape& shape) const {
    int width = shape.columns * std::max(attention_.products.size(), attention_.weights.size());
    for (const Attention::Sum& sum : attention_.sums)
      width += padded_width(attention_.by_column[sum.values]);
    return shape.warp_rows * width / 32;
  }

  AttentionShape choose_shape(std::span<const int64_t> hints, const Gpu& gpu) const {
    constexpr int kMostFloats = 160;  // Of 255 registers.
    const int64_t rows = attention_.rows.evaluate(hints);
    const int64_t tasks = (attention_.pieces * attention_.batches).evaluate(hints);
    for (AttentionShape shape : kAttentionShapes) {
      if (shape.warp_rows > 16 && tasks * (rows / shape.rows()) < 2 * gpu.multiprocessors) continue;
      while (attention_.rows.is_constant() && shape.warps > 1 && 2 * rows <= shape.rows())
        shape.warps /= 2;
      if (floats_of(shape) <= kMostFloats && shared_bytes(shape) <= gpu.shared_bytes())
        return shape;
    }
    fail<UnsupportedError>("attention's heads don't fit the GPU's registers and shared memory");
  }

  void write_operand(const std::string& name, const Attention::Operand& operand, int line_var) {
    out_.write_source(name, operand.element, line_var, {Attention::kFeature, operand.width});
  }

  // Declares a tile for each operand, from `start` on.
  void name_tiles(std::string_view stem, std::span<const Attention::Operand> operands, int lines,
                  const std::string& start) {
    for (size_t i = 0; i < operands.size(); ++i) {
      out_.line("const Tile<{}> {}{}{{dynamic_shared_memory() + {} + {}}};",
                padded_width(operands[i]) / 8, stem, i, start, words_of(operands.first(i), lines));
    }
  }
  void name_column_tiles(std::string_view stage) {
    name_tiles("columns", attention_.by_column, shape_.columns,
               fmt::format("{} + {} * {}", words_of(attention_.by_row, shape_.rows()), stage,
                           words_of(attention_.by_column, shape_.columns)));
  }

  void fill_tiles(std::string_view stem, std::span<const Attention::Operand> operands, int lines,
                  std::string_view first, const Size& extent) {
    for (size_t i = 0; i < operands.size(); ++i) {
      out_.line("fill<{0}, {1}, {2}, Index>({3}{4}, source_of_{3}{4}, {5}, {6}, 0, {7});",
                threads(), lines, padded_width(operands[i]) / 8, stem, i, first, out_.size(extent),
                ceil_div(operands[i].width, 8));
    }
  }

  void load_rows() {
    for (size_t i = 0; i < attention_.by_row.size(); ++i)
      write_operand(fmt::format("source_of_rows{}", i), attention_.by_row[i], Attention::kRow);
    name_tiles("rows", attention_.by_row, shape_.rows(), "0");
    fill_tiles("rows", attention_.by_row, shape_.rows(), "first_row", attention_.rows);
  }

  void write_column_functions() {
    for (size_t i = 0; i < attention_.by_column.size(); ++i) {
      write_operand(fmt::format("source_of_columns{}", i), attention_.by_column[i],
                    Attention::kColumn);
    }
    out_.open_function("is_hidden", "Index tile");
    out_.name_variable(Attention::Tile::kColumnTile, "tile");
    out_.line("return {};", out_.value(tile_.is_hidden));
    out_.close_function();
  }

  // The next tile is on its way while this one is worked on.
  void walk_columns() {
    const Size tiles = ceil_div(attention_.columns, shape_.columns);
    const std::string per_piece = out_.size(ceil_div(tiles, attention_.pieces));
    out_.line("Walk<Index> walk{{piece * {0}, least<Index>((piece + 1) * {0}, {1})}};", per_piece,
              out_.size(tiles));
    out_.open("for (Index tile = -1, next, stage = 0; tile < walk.end; tile = next, stage ^= 1)");
    out_.line("next = next_tile(walk, is_hidden);");
    out_.line("if (tile >= 0) await_copies();");
    out_.line("__syncthreads();");
    out_.open("if (next < walk.end)");
    name_column_tiles("(stage ^ 1)");
    fill_tiles("columns", attention_.by_column, shape_.columns,
               fmt::format("next * {}", shape_.columns), attention_.columns);
    out_.close();
    out_.line("if (tile < 0) continue;");
    out_.name_variable(Attention::Tile::kColumnTile, "tile");
    name_column_tiles("stage");
    add_tile();
    out_.close();
    out_.line("await_copies();");
  }

  void add_tile() {
    const std::string tile = fmt::format("Sums<{}, {}>", shape_.warp_rows, shape_.columns);
    for (size_t i = 0; i < attention_.products.size(); ++i) {
      const auto [left, right] = attention_.products[i];
      out_.line("{} product{} = {{}};", tile, i);
      out_.line("multiply<{}, {}>(product{}, rows{}, columns{}, warp_row);",
                type_of(attention_.by_row[left]), padded_width(attention_.by_row[left]), i, left,
                right);
    }
    for (size_t i = 0; i < attention_.weights.size(); ++i) out_.line("{} weights{};", tile, i);

    // Weights are about to be rounded to 16 bits.
    out_.approximate(approximable(tile_.weights, {tile_.visible}));
    open_elements(tile_.weights);
    for (size_t i = 0; i < tile_.weights.size(); ++i)
      out_.line("weights{}.at[i] = {};", i, out_.value(tile_.weights[i]));
    out_.close();
    out_.open(fmt::format("if (!{})", out_.value(tile_.is_visible)));
    open_elements({&tile_.visible, 1});
    out_.line("const bool is_seen = (column == column_of(weights0, i)) & {};",
              out_.value(tile_.visible));
    for (size_t i = 0; i < attention_.weights.size(); ++i) {
      out_.line("if (!is_seen) weights{}.at[i] = {};", i,
                attention_.has_softmax ? "minus_infinity()" : "0");
    }
    out_.close();
    out_.close();

    if (attention_.has_softmax) out_.line("soften(softmax, weights0{});", all_sums());
    for (size_t i = 0; i < attention_.sums.size(); ++i) {
      const Attention::Sum& sum = attention_.sums[i];
      out_.line("multiply<{}, {}>(sum{}, weights{}, transposed(columns{}));",
                type_of(attention_.by_column[sum.values]), shape_.columns, i, sum.weight,
                sum.values);
    }
  }

  // A loop over a thread's places in the tile. One past the end stands for the last.
  void open_elements(std::span<const Expr> roots) {
    const auto inside = [&](const std::string& place, std::string_view tile, int step,
                            const Size& extent) {
      if (loop::exact_quotient(extent, step)) return place;
      return fmt::format("least<Index>({}, {} - {} * {})", place, out_.size(extent - 1), tile,
                         step);
    };
    out_.open("#pragma unroll\nfor (int i = 0; i < weights0.kCount; ++i)");
    out_.define_variable(
        Attention::Tile::kRowInTile, "row",
        inside("warp_row + row_of(weights0, i)", "row_tile", shape_.rows(), attention_.rows));
    out_.define_variable(
        Attention::Tile::kColumnInTile, "column",
        inside("column_of(weights0, i)", "tile", shape_.columns, attention_.columns));
    out_.name_given(roots, [](int64_t i) { return fmt::format("product{}.at[i]", i); });
  }

  void finish() {
    if (attention_.has_softmax)
      out_.line("const auto logarithms = finish_softmax(softmax{});", all_sums());
    for (const loop::Store& store : attention_.log_sums) write_result(store, "logarithms", 1);
    for (size_t i = 0; i < attention_.sums.size(); ++i) {
      const Attention::Sum& sum = attention_.sums[i];
      write_result(sum.store, fmt::format("sum{}", i), attention_.by_column[sum.values].width);
    }
  }

  void write_result(const loop::Store& store, const std::string& sums, int64_t width) {
    const int lanes = width % 2 == 0 ? 2 : 1;
    const std::string name = out_.fresh_name("finish");
    out_.write_stores(name, {&store, 1}, Attention::kRow, {Attention::kFeature, width}, lanes);
    out_.line("finish_sums<{}, Index>({}, first_row + warp_row, {}, {}, {});", lanes, sums,
              out_.size(attention_.rows), width, name);
  }

  static std::string_view type_of(const Attention::Operand& operand) {
    return runtime::storage_type(operand.element->dtype);
  }

  // As further arguments.
  std::string all_sums() const {
    std::string text;
    for (size_t i = 0; i < attention_.sums.size(); ++i) text += fmt::format(", sum{}", i);
    return text;
  }

  const Attention attention_;
  KernelWriter out_;
  const AttentionShape shape_;
  const Attention::Tile tile_;
};

}  // namespace

runtime::KernelCode generate_attention(const loop::Kernel& kernel, std::span<const int64_t> hints,
                                       bool wide, const Gpu& gpu) {
  return AttentionGenerator(kernel, hints, gpu).run(wide);
}

}  // namespace sluice::cuda
