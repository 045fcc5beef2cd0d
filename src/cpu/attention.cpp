#include "cpu/attention.h"

#include "loop/attention.h"

namespace sluice::cpu {
namespace {

using loop::Attention;

constexpr int kTileColumns = 64;

// Operands are widened to float32, a tile at a time. Each array's last axis is the task's rows,
// except in the columns' operands.
class AttentionWriter {
 public:
  AttentionWriter(const loop::Kernel& kernel, runtime::SourceWriter& out)
      : attention_(kernel),
        out_(out),
        lanes_(attention_.rows.constant().value_or(INT64_MAX) <= 16 ? 16 : 64),
        tile_(attention_.tile(lanes_, kTileColumns)) {}

  graph::Size run() {
    // Tasks take rows from either end by turns, so that a causal mask is fair to all threads.
    const graph::Size row_tiles = ceil_div(attention_.rows, lanes_);
    const std::string tiles = out_.size(row_tiles);
    out_.define_variable(Attention::kBatch, "batch", fmt::format("task / {}", tiles));
    out_.line("const Index turn = task % {};", tiles);
    out_.define_variable(Attention::Tile::kRowTile, "row_tile",
                         fmt::format("turn % 2 ? {} - 1 - turn / 2 : turn / 2", tiles));
    out_.line("const Index first_row = row_tile * {};", lanes_);
    out_.line("const Index lanes = least<Index>({}, {} - first_row);", lanes_,
              out_.size(attention_.rows));
    load_rows();
    for (size_t i = 0; i < attention_.sums.size(); ++i)
      declare(fmt::format("sum{}", i), attention_.by_column[attention_.sums[i].values].width);
    if (attention_.has_softmax) out_.line("Softmax<{}> softmax;", lanes_);
    for (size_t i = 0; i < attention_.weights.size(); ++i)
      declare(fmt::format("weights{}", i), kTileColumns);

    out_.open(fmt::format("for (Index tile = 0; tile < {}; ++tile)",
                          out_.size(ceil_div(attention_.columns, kTileColumns))));
    add_tile();
    out_.close();
    finish();
    return attention_.batches * row_tiles;
  }

 private:
  void declare(const std::string& name, int64_t lines) {
    out_.line("alignas(64) f32 {}[{}][{}] = {{}};", name, lines, lanes_);
  }

  void open_features(int64_t width) {
    out_.open(
        fmt::format("#pragma omp simd reduction(|:failed)\nfor (Index e = 0; e < {}; ++e)", width));
    out_.name_variable(Attention::kFeature, "e");
  }
  void open_rows(bool is_innermost) {
    out_.open(fmt::format("{}for (Index lane = 0; lane < lanes; ++lane)",
                          is_innermost ? "#pragma omp simd reduction(|:failed)\n" : ""));
    out_.define_variable(Attention::kRow, "row", "first_row + lane");
    out_.name_variable(Attention::Tile::kRowInTile, "lane");
  }
  // One past the end stands for the last.
  void open_columns() {
    out_.open(fmt::format("for (Index i = 0; i < {}; ++i)", kTileColumns));
    out_.define_variable(Attention::Tile::kColumnInTile, "place", "least(i, last_place)");
    out_.define_variable(Attention::kColumn, "column",
                         fmt::format("tile * {} + place", kTileColumns));
  }
  void close_both() {
    out_.close();
    out_.close();
  }

  void load_rows() {
    for (size_t i = 0; i < attention_.by_row.size(); ++i) {
      const auto& [element, width] = attention_.by_row[i];
      declare(fmt::format("rows{}", i), width);
      open_rows(false);
      open_features(width);
      out_.line("rows{}[e][lane] = {};", i, out_.value(element));
      close_both();
    }
  }

  void add_tile() {
    out_.name_variable(Attention::Tile::kColumnTile, "tile");
    out_.line("if ({}) continue;", out_.value(tile_.is_hidden));
    out_.line("const Index last_place = {} - 1 - tile * {};", out_.size(attention_.columns),
              kTileColumns);

    for (size_t i = 0; i < attention_.by_column.size(); ++i) {
      const auto& [element, width] = attention_.by_column[i];
      out_.line("alignas(64) f32 columns{}[{}][{}];", i, kTileColumns, width);
      open_columns();
      open_features(width);
      out_.line("columns{}[i][e] = {};", i, out_.value(element));
      close_both();
    }
    for (size_t i = 0; i < attention_.products.size(); ++i) {
      const auto [left, right] = attention_.products[i];
      declare(fmt::format("product{}", i), kTileColumns);
      out_.line("multiply<{}, 1>(product{}, columns{}[0], rows{});", attention_.by_row[left].width,
                i, right, left);
    }
    find_weights();
    if (attention_.has_softmax) out_.line("soften(softmax, weights0{});", all_sums());
    for (size_t i = 0; i < attention_.sums.size(); ++i) {
      const Attention::Sum& sum = attention_.sums[i];
      out_.line("multiply<1, {}>(sum{}, columns{}[0], weights{});",
                attention_.by_column[sum.values].width, i, sum.values, sum.weight);
    }
  }

  void find_weights() {
    const auto open_elements = [&](std::span<const loop::Expr> roots) {
      open_columns();
      open_rows(true);
      out_.name_given(roots, [](int64_t i) { return fmt::format("product{}[i][lane]", i); });
    };
    open_elements(tile_.weights);
    for (size_t i = 0; i < attention_.weights.size(); ++i)
      out_.line("weights{}[i][lane] = {};", i, out_.value(tile_.weights[i]));
    close_both();

    out_.open(fmt::format("if (!{})", out_.value(tile_.is_visible)));
    open_elements({&tile_.visible, 1});
    out_.line("const bool is_seen = (place == i) & {};", out_.value(tile_.visible));
    for (size_t i = 0; i < attention_.weights.size(); ++i) {
      out_.line("weights{0}[i][lane] = op_where(is_seen, weights{0}[i][lane], {1});", i,
                attention_.has_softmax ? "-__builtin_inff()" : "0.f");
    }
    close_both();
    out_.close();
  }

  void finish() {
    if (attention_.has_softmax) {
      declare("logarithms", 1);
      out_.line("finish_softmax(softmax, logarithms{});", all_sums());
    }
    for (const loop::Store& store : attention_.log_sums) write_result(store, "logarithms", 1);
    for (size_t i = 0; i < attention_.sums.size(); ++i) {
      const Attention::Sum& sum = attention_.sums[i];
      write_result(sum.store, fmt::format("sum{}", i), attention_.by_column[sum.values].width);
    }
  }

  void write_result(const loop::Store& store, const std::string& sums, int64_t width) {
    open_rows(false);
    open_features(width);
    out_.name_value(loop::ops::given(0), sums + "[e][lane]");
    const std::string value = out_.unrounded_value(store.value);
    out_.line("store({}, {});", out_.address(*store.buffer, store.index), value);
    close_both();
  }

  // As further arguments.
  std::string all_sums() const {
    std::string text;
    for (size_t i = 0; i < attention_.sums.size(); ++i) text += fmt::format(", sum{}", i);
    return text;
  }

  const Attention attention_;
  runtime::SourceWriter& out_;
  const int lanes_;
  const Attention::Tile tile_;
};

}  // namespace

graph::Size write_attention(const loop::Kernel& kernel, runtime::SourceWriter& out) {
  return AttentionWriter(kernel, out).run();
}

}  // namespace sluice::cpu
