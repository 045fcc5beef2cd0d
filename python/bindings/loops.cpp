// The loop IR, as users' lowerings build it. sluice/loops.py gives it PyTorch's manners.

#include "loops.h"

#include <nanobind/stl/vector.h>

#include <numeric>
#include <utility>

#include "casters.h"
#include "support/error.h"

namespace sluice::python {
namespace {

thread_local loop::GraphLowering* active_lowering = nullptr;

loop::GraphLowering& current_lowering() {
  if (!active_lowering) fail("loop IR can be built only inside a lowering, while it is called");
  return *active_lowering;
}

// Python may keep a piece of IR for longer than its program lives.
template <class T>
class Piece {
 public:
  Piece(T item) : item_(std::move(item)), program_(current_lowering().shared_program()) {}

  const T& operator*() const {
    if (program_.lock() != current_lowering().shared_program()) {
      fail("this piece of loop IR belongs to another graph");
    }
    return item_;
  }
  const T* operator->() const { return &**this; }

 private:
  T item_;
  std::weak_ptr<loop::Program> program_;
};

using PyIndex = Piece<loop::Index>;
using PyExpr = Piece<loop::Expr>;
using PyBox = Piece<loop::TensorBox>;

// An index that can't be shown to lie on its axis is checked when the kernel runs.
loop::Indices checked_indices(const std::vector<PyIndex>& indices, const graph::Shape& sizes) {
  if (indices.size() != sizes.size()) {
    fail("load: a tensor of rank {} was given {} indices", sizes.size(), indices.size());
  }
  loop::Indices checked;
  for (const PyIndex& index : indices) {
    checked.push_back(loop::ops::indirect(loop::ops::index_value(*index), sizes[checked.size()]));
  }
  return checked;
}

// Rounds down, as Python does, even where the index may be negative.
loop::Index floored_digit(const loop::Index& index, const graph::Size& divisor) {
  const std::optional<graph::Size> lowest = index.lowest();
  if (!lowest || !divisor.known_nonnegative() || divisor == 0) {
    fail("an index can be divided only by a positive size, and if it has a lower bound");
  }
  const graph::Size shift = lowest->known_nonnegative() ? 0 : floor_div(*lowest, divisor);
  return loop::digit(index - shift * divisor, divisor, {}) + shift;
}

void bind_indices(nb::module_& m) {
  using graph::Size;
  const auto plus = [](const PyIndex& a, const Size& b) { return PyIndex(*a + b); };
  const auto times = [](const PyIndex& a, const Size& b) { return PyIndex(*a * b); };
  const nb::is_operator op;
  nb::class_<PyIndex>(m, "Index")
      .def("__init__", [](PyIndex* self, const Size& value) { new (self) PyIndex(value); })
      .def(
          "__add__", [](const PyIndex& a, const PyIndex& b) { return PyIndex(*a + *b); }, op)
      .def("__add__", plus, op)
      .def("__radd__", plus, op)
      .def(
          "__sub__", [](const PyIndex& a, const PyIndex& b) { return PyIndex(*a - *b); }, op)
      .def(
          "__sub__", [](const PyIndex& a, const Size& b) { return PyIndex(*a - b); }, op)
      .def(
          "__rsub__", [](const PyIndex& a, const Size& b) { return PyIndex(loop::Index(b) - *a); },
          op)
      .def("__neg__", [](const PyIndex& a) { return PyIndex(*a * Size(-1)); })
      .def("__mul__", times, op)
      .def("__rmul__", times, op)
      .def(
          "__floordiv__",
          [](const PyIndex& a, const Size& b) { return PyIndex(floored_digit(*a, b)); }, op)
      .def(
          "__mod__",
          [](const PyIndex& a, const Size& b) {
            const Size lowest = a->lowest().value_or(-1);
            return PyIndex(lowest.known_nonnegative() ? loop::digit(*a, 1, b)
                                                      : *a - floored_digit(*a, b) * b);
          },
          op);
  m.def("variables", [](const graph::Shape& sizes) {
    current_lowering();
    const loop::Indices indices = loop::variables(sizes);
    return std::vector<PyIndex>(indices.begin(), indices.end());
  });
}

void bind_expressions(nb::module_& m) {
  namespace ops = loop::ops;
  nb::class_<PyExpr>(m, "Expr").def_prop_ro("dtype", [](const PyExpr& x) { return (*x)->dtype; });
  m.def("constant", [](const graph::Scalar& value, DType dtype) {
    return PyExpr(ops::constant(value, dtype));
  });
  m.def("index_value", [](const PyIndex& index) { return PyExpr(ops::index_value(*index)); });
  m.def("indirect",
        [](const PyExpr& x, const graph::Size& size) { return PyIndex(ops::indirect(*x, size)); });
  m.def("cast", [](const PyExpr& x, DType dtype) { return PyExpr(ops::cast(*x, dtype)); });
  m.def("masked", [](const PyExpr& condition, const PyExpr& value, const PyExpr& otherwise) {
    return PyExpr(ops::masked(*condition, *value, *otherwise));
  });
  m.def("apply", [](std::string_view name, const std::vector<PyExpr>& operands) {
    const std::optional<graph::Op> op = graph::parse_op(name);
    if (!op) fail("there is no op '{}'", name);
    std::vector<loop::Expr> exprs;
    exprs.reserve(operands.size());
    for (const PyExpr& operand : operands) exprs.push_back(*operand);
    return PyExpr(ops::apply(*op, std::move(exprs)));
  });
}

void bind_boxes(nb::module_& m) {
  using graph::Shape;
  nb::class_<PyBox>(m, "Box")
      .def("__init__",
           [](PyBox* self, Shape sizes, const PyExpr& element) {
             new (self) PyBox(loop::TensorBox(std::move(sizes), *element));
           })
      .def_prop_ro("dtype", [](const PyBox& x) { return x->dtype(); })
      .def_prop_ro("sizes", [](const PyBox& x) { return x->sizes(); })
      .def("load",
           [](const PyBox& x, const std::vector<PyIndex>& indices) {
             return PyExpr(x->load(checked_indices(indices, x->sizes())));
           })
      .def("realized",
           [](const PyBox& x) {
             return PyBox(
                 loop::TensorBox(loop::TensorBox(*x).realize(current_lowering().program())));
           })
      .def("reduced", [](const PyBox& x, graph::Reducer reducer, int first_axis) {
        const Shape kept(x->sizes().begin(), x->sizes().begin() + first_axis);
        std::vector<int> axes(x->sizes().size() - first_axis);
        std::iota(axes.begin(), axes.end(), first_axis);
        return PyBox(reshape(
            loop::Reduction::create(current_lowering().program(), reducer, *x, axes), kept));
      });
}

const Submodule kLoopModule("loop", [](nb::module_& m) {
  bind_indices(m);
  bind_expressions(m);
  bind_boxes(m);
});

}  // namespace

loop::TensorBox lower_in_python(nb::handle lower, loop::GraphLowering& lowering,
                                const graph::Node& node,
                                std::span<const loop::TensorBox> operands) {
  const nb::gil_scoped_acquire gil;
  const auto restore = [](loop::GraphLowering** previous) { active_lowering = *previous; };
  loop::GraphLowering* previous = std::exchange(active_lowering, &lowering);
  const std::unique_ptr<loop::GraphLowering*, decltype(restore)> scope(&previous, restore);

  const std::vector<PyBox> boxes(operands.begin(), operands.end());
  const loop::TensorBox result = *nb::cast<PyBox>(lower(boxes, node.get<graph::Callee>().sizes));
  const bool fits = graph::product(result.sizes()) == graph::product(node.type.shape);
  const bool same_rank = result.sizes().size() == node.type.shape.size();
  return cast(fits && !same_rank ? reshape(result, node.type.shape) : result, node.type.dtype);
}

}  // namespace sluice::python
