#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/string_view.h>

#include "graph/attributes.h"
#include "graph/op.h"

namespace sluice::python {

// What Python sees of a size that is not a constant: _native.graph.SymbolicSize.
struct SymbolicSize {
  graph::Size size;
};

}  // namespace sluice::python

namespace nanobind::detail {

// An int, or a SymbolicSize.
template <>
struct type_caster<sluice::graph::Size> {
  NB_TYPE_CASTER(sluice::graph::Size, const_name("int | SymbolicSize"))

  bool from_python(handle source, uint8_t, cleanup_list*) noexcept {
    if (isinstance<sluice::python::SymbolicSize>(source)) {
      value = inst_ptr<sluice::python::SymbolicSize>(source)->size;
      return true;
    }
    if (!PyLong_Check(source.ptr())) return false;
    value = static_cast<int64_t>(PyLong_AsUnsignedLongLongMask(source.ptr()));
    return true;
  }

  static handle from_cpp(const Value& size, rv_policy, cleanup_list*) noexcept {
    if (size.is_constant()) return PyLong_FromLongLong(size.offset());
    return cast(sluice::python::SymbolicSize{size}).release();
  }
};

// A float, or a size.
template <>
struct type_caster<sluice::graph::Scalar> {
  NB_TYPE_CASTER(sluice::graph::Scalar, const_name("float | int | SymbolicSize"))

  bool from_python(handle source, uint8_t flags, cleanup_list* cleanup) noexcept {
    if (PyFloat_Check(source.ptr())) {
      value = PyFloat_AsDouble(source.ptr());
      return true;
    }
    make_caster<sluice::graph::Size> size;
    if (!size.from_python(source, flags, cleanup)) return false;
    value = size.value;
    return true;
  }
};

// An enumeration as its name.
template <class Enum, std::optional<Enum> (*kParse)(std::string_view)>
struct name_caster {
  NB_TYPE_CASTER(Enum, const_name("str"))

  bool from_python(handle source, uint8_t, cleanup_list*) noexcept {
    std::string_view name;
    const auto parsed = try_cast(source, name) ? kParse(name) : std::nullopt;
    if (parsed) value = *parsed;
    return parsed.has_value();
  }

  static handle from_cpp(Enum item, rv_policy, cleanup_list*) noexcept {
    const std::string_view name = format_as(item);
    return PyUnicode_FromStringAndSize(name.data(), static_cast<Py_ssize_t>(name.size()));
  }
};

template <>
struct type_caster<sluice::DType> : name_caster<sluice::DType, sluice::parse_dtype> {};
template <>
struct type_caster<sluice::graph::Op> : name_caster<sluice::graph::Op, sluice::graph::parse_op> {};
template <>
struct type_caster<sluice::graph::Reducer>
    : name_caster<sluice::graph::Reducer, sluice::graph::parse_reducer> {};

}  // namespace nanobind::detail
