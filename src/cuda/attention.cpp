#include "cuda/attention.h"

#include <fmt/ranges.h>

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
  bool by_groups = false;  // Of four warps, which multiply together.
  int rows() const { return warps * warp_rows; }
};

// From the most efficient to the one that needs the least.
constexpr AttentionShape kAttentionShapes[] = {{4, 16, 64, true}, {4, 32, 64}, {4, 16, 64},
                                               {4, 16, 32},       {4, 16, 16}, {2, 16, 16},
                                               {1, 16, 16}};

constexpr int kBatchesInCache = 16;

// Tensor cores take 16 elements at a time.
int padded_width(const Attention::Operand& operand) { return round_up(operand.width, 16); }

bool is_constant(Expr expr) { return expr->kind == loop::ExprNode::Kind::kConstant; }

// Whether it is a product of rows and columns, times a positive number.
bool is_scaled_product(Expr expr) {
  return expr->op == loop::Op::kMul && expr->operands[0]->kind == loop::ExprNode::Kind::kGiven &&
         is_constant(expr->operands[1]) && expr->operands[1]->constant.real() &&
         *expr->operands[1]->constant.real() > 0;
}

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
    find_task(row_tiles);
    for (size_t i = 0; i < attention_.sums.size(); ++i) {
      out_.line("Sums<{}, {}> sum{} = {{}};", shape_.warp_rows,
                padded_width(attention_.by_column[attention_.sums[i].values]), i);
    }
    if (attention_.has_softmax) start_softmax();
    walk_columns();
    finish();

    runtime::KernelCode code = out_.finish_kernel(wide, threads(), blocks_per_multiprocessor());
    code.tasks = attention_.pieces * attention_.batches * row_tiles;
    code.shared_bytes = shared_bytes(shape_);
    return code;
  }

 private:
  int threads() const { return 32 * shape_.warps; }

  // Blocks take turns at the tensor cores, so registers are left for as many as may fit.
  int blocks_per_multiprocessor() const {
    constexpr int kRegisters = 64 << 10, kOtherRegisters = 40, kEnough = 4;
    if (!shape_.by_groups) return 1;
    return std::min(kRegisters / threads() / (floats_of(shape_) + kOtherRegisters), kEnough);
  }

  static int words_of(std::span<const Attention::Operand> operands, int lines, bool by_groups) {
    int words = 0;
    for (const Attention::Operand& operand : operands)
      words += lines * (padded_width(operand) / 8 + !by_groups);
    return words;
  }
  int shared_bytes(const AttentionShape& shape) const {
    return 16 * (words_of(attention_.by_row, shape.rows(), shape.by_groups) +
                 2 * words_of(attention_.by_column, shape.columns, shape.by_groups));
  }

  // How many floats each thread holds. Weights take the places of the products.
  int floats_of(const AttentionShape& shape) const {
    int width = shape.columns * std::max(attention_.products.size(), attention_.weights.size());
    for (const Attention::Sum& sum : attention_.sums)
      width += padded_width(attention_.by_column[sum.values]);
    return shape.warp_rows * width / 32;
  }

  bool fits(const AttentionShape& shape, const Gpu& gpu) const {
    const auto fills_panels = [](const Attention::Operand& x) { return padded_width(x) % 64 == 0; };
    if (shape.by_groups &&
        !(gpu.has_warp_groups() && std::ranges::all_of(attention_.by_column, fills_panels)))
      return false;
    const int most_floats = shape.by_groups ? 192 : 160;  // Of 255 registers.
    return floats_of(shape) <= most_floats && shared_bytes(shape) <= gpu.shared_bytes();
  }

  // Blocks of over 64 rows read fewer columns in all, if there are enough to fill the GPU. They
  // must be no coarser than the mask.
  bool may_be_tall(const AttentionShape& shape, std::span<const int64_t> hints,
                   const Gpu& gpu) const {
    const auto tables_read = [&](int rows) {
      return std::ranges::count_if(loop::post_order(attention_.tile(rows, shape.columns).is_hidden),
                                   &loop::ExprNode::buffer);
    };
    const Size blocks = attention_.pieces * attention_.batches;
    return blocks.evaluate(hints) * (attention_.rows.evaluate(hints) / shape.rows()) >=
               2 * gpu.multiprocessors &&
           tables_read(shape.rows()) == tables_read(64);
  }

  AttentionShape choose_shape(std::span<const int64_t> hints, const Gpu& gpu) const {
    for (const AttentionShape& shape : kAttentionShapes) {
      if (fits(shape, gpu) && (shape.rows() <= 64 || may_be_tall(shape, hints, gpu))) return shape;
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
      const std::string type = shape_.by_groups
                                   ? fmt::format("Panels<{}>", lines)
                                   : fmt::format("Tile<{}>", padded_width(operands[i]) / 8);
      out_.line("const {} {}{}{{dynamic_shared_memory() + {} + {}}};", type, stem, i, start,
                words_of(operands.first(i), lines, shape_.by_groups));
    }
  }
  void name_column_tiles(std::string_view stage) {
    name_tiles(
        "columns", attention_.by_column, shape_.columns,
        fmt::format("{} + {} * {}", words_of(attention_.by_row, shape_.rows(), shape_.by_groups),
                    stage, words_of(attention_.by_column, shape_.columns, shape_.by_groups)));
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

  // Where early rows don't see the last columns, as under a causal mask, late rows go first.
  void find_task(const Size& row_tiles) {
    out_.open_function("hides", "Index batch, Index row_tile, Index tile");
    out_.name_variable(Attention::kBatch, "batch");
    out_.name_variable(Attention::Tile::kRowTile, "row_tile");
    out_.name_variable(Attention::Tile::kColumnTile, "tile");
    out_.line("return {};", out_.value(tile_.is_hidden));
    out_.close_function();

    const std::string per_piece = out_.size(row_tiles * attention_.batches);
    out_.define_variable(Attention::kPiece, "piece",
                         fmt::format("quot<Index>(block, {})", per_piece));
    out_.line("const auto task = task_of<Index>(rem<Index>(block, {}), {}, {}, {});", per_piece,
              out_.size(attention_.batches), out_.size(row_tiles), kBatchesInCache);
    out_.define_variable(Attention::kBatch, "batch", "task.batch");
    out_.define_variable(
        Attention::Tile::kRowTile, "row_tile",
        fmt::format("hides(batch, 0, {}) ? {} - task.row_tile : task.row_tile",
                    out_.size(max(column_tiles(), Size(1)) - 1), out_.size(row_tiles - 1)));
    out_.line("const Index first_row = row_tile * {};", shape_.rows());
    out_.line("const int warp_row = warp_number() * {};", shape_.warp_rows);
  }

  // A scale that is all there is to the scores costs nothing inside the softmax.
  void start_softmax() {
    Expr& scores = tile_.weights[0];
    const bool takes_scale = is_scaled_product(scores);
    out_.line("auto softmax = start_softmax<{}>({});", shape_.warp_rows,
              takes_scale ? out_.value(scores->operands[1]) : "1");
    if (takes_scale) scores = scores->operands[0];
  }

  Size column_tiles() const { return ceil_div(attention_.columns, shape_.columns); }

  // The next tile is on its way while this one is worked on.
  void walk_columns() {
    for (size_t i = 0; i < attention_.by_column.size(); ++i) {
      write_operand(fmt::format("source_of_columns{}", i), attention_.by_column[i],
                    Attention::kColumn);
    }
    const std::string per_piece = out_.size(ceil_div(column_tiles(), attention_.pieces));
    out_.line("Walk<Index> walk{{piece * {0}, least<Index>((piece + 1) * {0}, {1})}};", per_piece,
              out_.size(column_tiles()));
    out_.open_function("load_next_tile", "Index stage");
    out_.line("const auto is_hidden = [&](Index tile) {{ return hides(batch, row_tile, tile); }};");
    out_.line("const Index next = next_tile(walk, is_hidden);");
    out_.line("if (next == walk.end) return next;");
    name_column_tiles("stage");
    fill_tiles("columns", attention_.by_column, shape_.columns,
               fmt::format("next * {}", shape_.columns), attention_.columns);
    out_.line("return next;");
    out_.close_function();
    out_.line("const Index first_tile = load_next_tile(0);");
    load_rows();

    out_.open(
        "#pragma unroll 1\n"
        "for (Index tile = first_tile, next, stage = 0; tile < walk.end; tile = next, stage ^= 1)");
    out_.name_variable(Attention::Tile::kColumnTile, "tile");
    out_.line("await_copies();");
    if (shape_.by_groups) out_.line("publish_shared_memory();");
    out_.line("__syncthreads();");
    name_column_tiles("stage");
    add_tile();
    out_.close();
    out_.line("await_copies();");
  }

  void add_tile() {
    const std::string tile = fmt::format("Sums<{}, {}>", shape_.warp_rows, shape_.columns);
    const std::string_view multiply = shape_.by_groups ? "start_multiply" : "multiply";
    if (!shape_.by_groups) out_.line("next = load_next_tile(stage ^ 1);");
    for (size_t i = 0; i < attention_.products.size(); ++i) {
      const auto [left, right] = attention_.products[i];
      out_.line("{} product{}{};", tile, i, shape_.by_groups ? "" : " = {}");
      out_.line("{}<{}, {}>(product{}, rows{}, columns{}{});", multiply,
                type_of(attention_.by_row[left]), padded_width(attention_.by_row[left]), i, left,
                right, shape_.by_groups ? "" : ", warp_row");
    }
    if (shape_.by_groups) out_.line("next = load_next_tile(stage ^ 1);");
    await_products("product", attention_.products.size());
    for (size_t i = 0; i < attention_.weights.size(); ++i) out_.line("{} weights{};", tile, i);

    // Weights are about to be rounded to 16 bits.
    const std::unordered_set<Expr> approximate = approximable(tile_.weights, {tile_.visible});
    out_.approximate(approximate);
    open_elements(tile_.weights, "warp_row");
    for (const Expr expr : loop::post_order(tile_.weights)) {
      if (approximate.contains(expr)) name_shifted_exp(expr);
    }
    for (size_t i = 0; i < tile_.weights.size(); ++i)
      out_.line("weights{}.at[i] = {};", i, out_.value(tile_.weights[i]));
    out_.close();
    // All lanes agree, so this loop runs once at most, with ~lanes as zero. ptxas would turn an
    // `if` into work for every tile, and would hoist from a loop whose rows didn't use its counter.
    out_.open(fmt::format(
        "#pragma unroll 1\nfor (u32 lanes = __ballot_sync(~0u, !{}); lanes != 0; ++lanes)",
        out_.value(tile_.is_visible)));
    open_elements({&tile_.visible, 1}, "warp_row + int(~lanes)");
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
      out_.line("{}<{}, {}>(sum{}, weights{}, {}(columns{}));", multiply,
                type_of(attention_.by_column[sum.values]), shape_.columns, i, sum.weight,
                shape_.by_groups ? "" : "transposed", sum.values);
    }
    await_products("sum", attention_.sums.size());
  }

  void await_products(std::string_view stem, size_t count) {
    if (shape_.by_groups) out_.line("await_products({});", fmt::join(numbered(stem, count), ", "));
  }

  // The gradient's weights have this form.
  void name_shifted_exp(Expr expr) {
    const Expr power = expr->operands[0];
    if (expr->op != loop::Op::kExp || power->op != loop::Op::kSub ||
        !is_scaled_product(power->operands[0]))
      return;
    const std::vector<Expr>& factors = power->operands[0]->operands;
    const std::string scale = out_.value(factors[1]), shift = out_.value(power->operands[1]);
    out_.name_value(expr,
                    fmt::format("shifted_exp({}, {}, {})", out_.value(factors[0]), scale, shift));
  }

  // A loop over a thread's places in the tile. One past the end stands for the last.
  void open_elements(std::span<const Expr> roots, const std::string& first_row) {
    const auto inside = [&](const std::string& place, std::string_view tile, int step,
                            const Size& extent) {
      if (loop::exact_quotient(extent, step)) return place;
      return fmt::format("least<Index>({}, {} - {} * {})", place, out_.size(extent - 1), tile,
                         step);
    };
    out_.open("#pragma unroll\nfor (int i = 0; i < weights0.kCount; ++i)");
    out_.define_variable(
        Attention::Tile::kRowInTile, "row",
        inside(first_row + " + row_of(weights0, i)", "row_tile", shape_.rows(), attention_.rows));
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

  static std::vector<std::string> numbered(std::string_view stem, size_t count) {
    std::vector<std::string> names(count);
    for (size_t i = 0; i < count; ++i) names[i] = fmt::format("{}{}", stem, i);
    return names;
  }
  // As further arguments.
  std::string all_sums() const {
    return fmt::to_string(fmt::join(numbered(", sum", attention_.sums.size()), ""));
  }

  const Attention attention_;
  KernelWriter out_;
  const AttentionShape shape_;
  Attention::Tile tile_;
};

}  // namespace

runtime::KernelCode generate_attention(const loop::Kernel& kernel, std::span<const int64_t> hints,
                                       bool wide, const Gpu& gpu) {
  return AttentionGenerator(kernel, hints, gpu).run(wide);
}

}  // namespace sluice::cuda
