#include "programs.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

#include "graph/builder.h"
#include "graph/interpreter.h"
#include "graph/transform.h"

namespace sluice::testing {
namespace {

using namespace graph;
using enum DType;

Value apply_op(Op op, Value x) { return elementwise(op, {x}); }
Value input(Graph& g, DType dtype, Shape shape) {
  return g.add_input("x", {dtype, std::move(shape)});
}

void output(std::initializer_list<Value> values) {
  for (const Value value : values) value.graph().add_output(value);
}

Graph pointwise_ops() {
  Graph g;
  for (const DType dtype : {kFloat32, kFloat16, kBFloat16, kFloat64}) {
    const Value x = input(g, dtype, {24, 40}), row = input(g, dtype, {40});
    output({apply_op(Op::kGelu, x * 2 + row),
            apply_op(Op::kTanh, x) + apply_op(Op::kSigmoid, x * 9), apply_op(Op::kLog, x),
            cast(x * 9, kInt32), lt(x, row)});
  }
  const Value n = input(g, kInt8, {35});
  output({n * 77 / n, n % 3, elementwise(Op::kPow, {n, n}),
          elementwise(Op::kShiftRight, {n * 50, n})});
  return g;
}

Graph moved_elements() {
  Graph g;
  const Value x = input(g, kFloat16, {3, 32, 48});
  const Value halves = concat({-slice(x, 2, 24, 24), slice(x, 2, 0, 24)}, 2);
  std::vector<Value> rows(11);
  for (int i = 0; i < std::ssize(rows); ++i) rows[i] = slice(x, 1, 2 * i, 1) + i;
  const Value image = input(g, kFloat32, {2, 3, 9, 9});
  output({pad(image, {0, 1, 2, 0}, {1, 0, 1, 0}, 3)});
  output(
      {transpose(x, 1, 2) + 1, halves * x, pad(flip(x, 2), {0, 1, 3}, {0, 2, -1}, 7),
       concat(rows, 1),
       max_pool(image,
                {.kernel = {3, 3}, .strides = {2, 2}, .pad_before = {1, 1}, .pad_after = {1, 1}})});
  return g;
}

Graph indexed_elements() {
  Graph g;
  const Value table = input(g, kBFloat16, {8, 16}), picks = input(g, kInt64, {5, 16});
  const Value bytes = input(g, kInt8, {8, 16});
  output({take(table, picks, 0), gather_along(table, picks, 0),
          scatter_along(table, slice(table, 0, 1, 5), picks, 0, Reducer::kSum),
          scatter_along(bytes, cast(picks, kInt8), picks, 0, Reducer::kMax)});
  return g;
}

Graph row_reductions() {
  Graph g;
  for (const int length : {7, 96, 1000}) {
    const Value x = input(g, length == 96 ? kBFloat16 : kFloat32, {5, length});
    const Value weight = input(g, x.dtype(), {length});
    output({softmax(x, 1), layer_norm(x + 1, weight, weight, 1, 1e-5),
            reduce(Reducer::kArgMax, x, {1})});
  }
  const Value n = input(g, kInt16, {3, 4, 50});
  output({reduce(Reducer::kSum, n, {0, 2}), reduce(Reducer::kMin, lt(n, 4), {2})});
  return g;
}

Graph long_rows() {
  Graph g;
  output({softmax(input(g, kFloat32, {1, 20011}), 1)});
  return g;
}

// Rows that start and end inside a 16-byte word.
Graph ragged_rows() {
  Graph g;
  const Value x = input(g, kFloat16, {9, 131}), y = input(g, kFloat32, {3, g.add_symbol("n", 130)});
  const Value other = input(g, kFloat32, {131, 3});
  output({softmax(x, 1), reduce(Reducer::kArgMin, slice(x, 1, 1, 129), {1}), softmax(y, 1), y * 2,
          reduce(Reducer::kMax, slice(cast(x, kFloat32), 0, 0, 3) + transpose(other, 0, 1), {1})});
  return g;
}

Graph column_reductions() {
  Graph g;
  const Value x = input(g, kFloat16, {70, 48}), y = input(g, kFloat64, {3, 33, 5});
  output({reduce(Reducer::kSum, x, {0}), softmax(x, 0), reduce(Reducer::kArgMin, y, {1})});
  return g;
}

Graph split_reductions() {
  Graph g;
  const Value tall = input(g, kFloat32, {4099, 40}) * 2, flat = input(g, kFloat32, {300000});
  output({tall, mean(tall, {0}), reduce(Reducer::kMax, flat, {0}), flat - mean(flat, {0})});
  return g;
}

Graph scans() {
  Graph g;
  const Value x = input(g, kInt32, {3, 700});
  output({scan(Reducer::kSum, x, 1), scan(Reducer::kMax, cast(x, kFloat32), 0)});
  return g;
}

Graph symbolic_sizes() {
  Graph g;
  const Size batch = g.add_symbol("batch", 2), length = g.add_symbol("length", 9);
  const Value x = input(g, kFloat32, {batch, length, 32});
  const Value heads = transpose(reshape(x, {batch, length, 4, 8}), 1, 2);
  output({softmax(matmul(heads, transpose(heads, 2, 3)), 3), mean(x, {0, 1}), concat({x, x * 2}, 1),
          softmax(x, 2)});
  return g;
}

class RandomProgram {
 public:
  explicit RandomProgram(unsigned seed) : random_(seed) {}

  Graph build() {
    const Size first = below(2) ? graph_.add_symbol("n", 3) : Size(2 + below(5));
    std::vector<Value> values = {
        input(graph_, kInt32, {first, 4 + 2 * below(3), 8 * (1 + below(2))})};
    for (int step = 0; step < 14; ++step) {
      const Value x = values[values.size() - 1 - below(std::min<int>(values.size(), 3))];
      values.push_back(next(x, values[below(values.size())]));
      if (below(4) == 0) graph_.add_output(values.back());
    }
    graph_.add_output(values.back());
    return std::move(graph_);
  }

 private:
  int below(size_t limit) { return static_cast<int>(random_() % limit); }

  Value next(Value x, Value other) {
    const int axis = below(x.rank());
    const std::optional<int64_t> size = x.size(axis).constant();
    switch (below(10)) {
      case 0: return transpose(x, axis, below(x.rank()));
      case 1: return flip(x, axis);
      case 2: return size > 3 ? slice(x, axis, 1, *size / 2 - below(2), 1 + below(2)) : -x;
      case 3: return reshaped(x, axis);
      case 4: return size < 20 ? concat({x, x * 3}, axis) : x + 1;
      case 5: return x - reduce(below(2) ? Reducer::kSum : Reducer::kMax, x, {axis});
      case 6: return x * iota_like(x, axis);
      case 7: {
        Shape amounts(x.rank(), 0);
        amounts[axis] = 1 + below(4);
        return pad(x, amounts, amounts, 5);
      }
      default:
        const bool alike = product(other.shape()) == product(x.shape());
        return x + (alike ? reshape(other, x.shape()) : reduce(Reducer::kMin, x, {axis}));
    }
  }

  static Value iota_like(Value x, int axis) {
    return cast(iota(x.graph(), x.shape(), axis), kInt32);
  }

  // Splits the axis, or else merges it with the next.
  Value reshaped(Value x, int axis) {
    Shape shape = x.shape();
    if (mod(shape[axis], 2) == 0 && x.rank() < 5 && below(2)) {
      shape[axis] = floor_div(shape[axis], 2);
      shape.insert(shape.begin() + axis + below(2), 2);
    } else if (axis + 1 < x.rank()) {
      shape[axis] = shape[axis] * shape[axis + 1];
      shape.erase(shape.begin() + axis + 1);
    }
    return reshape(x, shape);
  }

  std::mt19937 random_;
  Graph graph_;
};

Tensor random_tensor(DType dtype, const Ints& shape, std::mt19937& random) {
  std::vector<double> values(checked_numel(shape));
  std::normal_distribution<double> normal;
  for (double& value : values) value = is_floating(dtype) ? normal(random) : int(random() % 12) - 6;
  return Tensor::of(shape, values).cast(dtype);
}

void expect_near(const Tensor& actual, const Tensor& expected, double slack) {
  ASSERT_EQ(actual.dtype(), expected.dtype());
  ASSERT_EQ(actual.shape(), expected.shape());
  const DType dtype = actual.dtype();
  const double tolerance = dtype == kBFloat16   ? 2e-2
                           : dtype == kFloat16  ? 3e-3
                           : is_floating(dtype) ? 1e-5
                                                : 0;
  const std::vector<double> got = actual.to_vector<double>(), wanted = expected.to_vector<double>();
  // Errors count against the typical magnitude, as well as against the element's own.
  const double typical =
      std::accumulate(wanted.begin(), wanted.end(), 0.0, [&](double sum, double x) {
        return std::isfinite(x) ? sum + std::abs(x) / wanted.size() : sum;
      });
  for (size_t i = 0; i < got.size(); ++i) {
    if (got[i] == wanted[i] || (std::isnan(got[i]) && std::isnan(wanted[i]))) continue;
    ASSERT_NEAR(got[i], wanted[i], slack * tolerance * (typical + std::abs(wanted[i])))
        << "element " << i;
  }
}

}  // namespace

const std::vector<TestProgram>& test_programs() {
  static const std::vector<TestProgram> programs = {
      {"PointwiseOps", pointwise_ops},
      {"MovedElements", moved_elements},
      {"IndexedElements", indexed_elements},
      {"RowReductions", row_reductions},
      {"LongRows", long_rows},
      {"RaggedRows", ragged_rows},
      {"ColumnReductions", column_reductions},
      {"SplitReductions", split_reductions},
      {"Scans", scans},
      {"SymbolicSizes", symbolic_sizes},
  };
  return programs;
}

Graph random_program(unsigned seed) { return RandomProgram(seed).build(); }

void expect_matches_interpreter(Graph graph, const std::shared_ptr<runtime::Device>& device,
                                const std::shared_ptr<runtime::Library>& library, Matmuls matmuls,
                                double slack) {
  const auto executable =
      compile(rebuild(graph, [](auto&&...) { return Value(); }),
              {.environment = {.device = device, .library = library}, .matmuls = matmuls});
  std::mt19937 random(1);
  for (int growth = 0; growth <= (graph.symbols().empty() ? 0 : 5); growth += 5) {
    Ints symbols;
    for (const Symbol& symbol : graph.symbols()) symbols.push_back(symbol.hint + growth);
    std::vector<Tensor> inputs;
    for (const Value value : graph.inputs()) {
      inputs.push_back(random_tensor(value.dtype(), evaluate(value.shape(), symbols), random));
    }
    const std::vector<Tensor> expected = interpret(graph, inputs), actual = executable->run(inputs);
    ASSERT_EQ(actual.size(), expected.size());
    for (size_t i = 0; i < actual.size(); ++i) {
      SCOPED_TRACE("output " + std::to_string(i));
      expect_near(actual[i], expected[i], slack);
    }
  }
}

}  // namespace sluice::testing
