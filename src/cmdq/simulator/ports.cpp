#include "cmdq/simulator/ports.h"

#include <cmath>

#include "support/error.h"

namespace sluice::cmdq {
namespace {

// Saturation suits activations. An index that changed on its way in would give a wrong answer.
void check_integers(const Port& port, const std::vector<double>& values) {
  const Operand& data = port.data;
  const bool exact = !is_float(data.type) && data.scale == 1;
  for (const double value : values) {
    const double level = value + data.zero_point;
    if (value != std::trunc(value))
      fail("input '{}' is {}, but holds {}", port.name, port.dtype, value);
    if (exact && (level < lowest(data.type) || level > highest(data.type)))
      fail("'{}' holds {}, beyond the NPU's {}", port.name, value, name_of(data.type));
  }
}

}  // namespace

DType host_dtype(const Port& port) {
  const std::optional<DType> dtype = parse_dtype(port.dtype);
  if (!dtype) fail("'{}' has the unknown type {}", port.name, port.dtype);
  return *dtype;
}

void write_port(const Port& port, const Tensor& given, Memory& memory) {
  if (given.shape() != port.shape) {
    fail("input '{}' has shape [{}], but the model was compiled for [{}]", port.name,
         fmt::join(given.shape(), ", "), fmt::join(port.shape, ", "));
  }
  if (is_floating(host_dtype(port)))
    return memory.write(port.data, layout_of(port), given.to_vector<float>().data());
  const std::vector<double> values = given.to_vector<double>();
  check_integers(port, values);
  memory.write(port.data, layout_of(port), values.data());
}

Tensor read_port(const Port& port, const Memory& memory) {
  const DType dtype = host_dtype(port);
  Tensor reals(DType::kFloat64, port.shape);
  read_reals(memory.of(port.data), port.data, layout_of(port), reals.values<double>().data());
  if (!is_floating(dtype))
    for (double& value : reals.values<double>()) value = std::nearbyint(value);
  return reals.cast(dtype);
}

}  // namespace sluice::cmdq
