#include "cmdq/ports.h"

#include <cmath>

#include "sluice/tensor.h"
#include "support/error.h"

namespace sluice::cmdq {
namespace {

DType dtype_named(const std::string& name, const Port& port) {
  const std::optional<DType> dtype = parse_dtype(name);
  if (!dtype) fail("'{}' has the unknown type {}", port.name, name);
  return *dtype;
}

char numpy_kind(DType dtype) {
  if (dtype == DType::kBFloat16) return 'V';
  if (dtype == DType::kBool) return 'b';
  return is_floating(dtype) ? 'f' : is_unsigned(dtype) ? 'u' : 'i';
}

// Saturation suits activations. An index that changed on its way in would give a wrong answer.
void check_integers(const Port& port, const std::vector<double>& values) {
  const Operand& data = port.data;
  const bool exact = !is_float(data.type) && data.scale == 1;
  for (const double value : values) {
    const double level = value + data.zero_point;
    if (value != std::trunc(value))
      fail("input '{}' is {}, but holds {}", port.name, port.dtype, value);
    if (exact && (level < lowest(data.type) || level > highest(data.type)))
      fail("input '{}' holds {}, beyond the NPU's {}", port.name, value, name_of(data.type));
  }
}

}  // namespace

void write_port(const Port& port, const NpyArray& array, Memory& memory) {
  if (array.shape != port.shape) {
    fail("input '{}' has shape [{}], but the model was compiled for [{}]", port.name,
         fmt::join(array.shape, ", "), fmt::join(port.shape, ", "));
  }
  const Tensor given =
      Tensor::copy_of(dtype_named(array.dtype_name(), port), array.shape, array.data);
  if (is_floating(dtype_named(port.dtype, port)))
    return memory.write(port.data, layout_of(port), given.to_vector<float>().data());
  const std::vector<double> values = given.to_vector<double>();
  check_integers(port, values);
  memory.write(port.data, layout_of(port), values.data());
}

NpyArray read_port(const Port& port, const Memory& memory) {
  const DType dtype = dtype_named(port.dtype, port);
  Tensor reals(DType::kFloat64, port.shape);
  read_reals(memory.of(port.data), port.data, layout_of(port), reals.values<double>().data());
  if (!is_floating(dtype))
    for (double& value : reals.values<double>()) value = std::nearbyint(value);
  const Tensor result = reals.cast(dtype);
  return {numpy_kind(dtype),
          int(size_of(dtype)),
          port.shape,
          {result.bytes().begin(), result.bytes().end()}};
}

}  // namespace sluice::cmdq
