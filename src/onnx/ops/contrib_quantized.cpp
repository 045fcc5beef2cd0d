// onnxruntime's quantized ops, as a float op between Dequantize and Quantize. That is the form of a
// QDQ file, which every back end knows.

#include "graph/cpu_calls.h"
#include "onnx/ops/common.h"

namespace sluice::onnx {
namespace {

// Its scale and zero point are scalars, or vectors along `axis`.
Value real_tensor(const Call& call, Value q, Value scale, Value zero_point, int64_t axis = -1) {
  if (zero_point && product(zero_point.shape()) == 1)
    zero_point = broadcast_to(reshape(zero_point, {}), scale.shape());
  if (zero_point && product(scale.shape()) == 1)
    scale = broadcast_to(reshape(scale, {}), zero_point.shape());
  if (scale.rank() <= 1)
    return call.apply("DequantizeLinear", {q, scale, zero_point}, {{"axis", Ints{axis}}});
  const Value steps = cast(q, scale.dtype());
  return (zero_point ? steps - cast(zero_point, scale.dtype()) : steps) * scale;
}

// The input `index`, which its scale and zero point follow.
Value real_input(const Call& call, int index, int64_t axis = -1) {
  return real_tensor(call, call[index], call[index + 1], call.optional(index + 2), axis);
}

// By the scale in the input `index` and the zero point after it.
Value quantized_output(const Call& call, Value y, int index, DType dtype) {
  const Value zero_point =
      call.optional(index + 1) ? reshape(call[index + 1], {}) : full(call.graph(), {dtype, {}}, 0);
  return quantize(y, reshape(call[index], {}), zero_point, {});
}

template <Op kOp>
Value qlinear_binary(Call& call) {
  const Value y = elementwise(kOp, {real_input(call, 0), real_input(call, 3)});
  return quantized_output(call, y, 6, call[0].dtype());
}

Value qlinear_unary(const Call& call, std::string_view op) {
  const bool channels_last = call.flag("channels_last");
  const Value x = real_input(call, 0);
  const Value y = call.apply(op, {channels_last ? move_axis(x, -1, 1) : x});
  return quantized_output(call, channels_last ? move_axis(y, 1, -1) : y, 3, call[0].dtype());
}

Value convert_qlinear_softmax(Call& call) {
  const Value x = real_input(call, 0);
  const int axis = call.axis(x.rank(), -1);
  const Value y = call.integer("opset") < 13 ? reshape(softmax(flatten(x, axis), 1), x.shape())
                                             : softmax(x, axis);
  return quantized_output(call, y, 3, call[0].dtype());
}

Value convert_qlinear_concat(Call& call) {
  std::vector<Value> parts = {real_input(call, 2)};
  for (int i = 5; i < std::ssize(call.items()); i += 3) parts.push_back(real_input(call, i));
  return quantized_output(call, concat(parts, call.axis(call[2].rank())), 0, call[2].dtype());
}

Value convert_qlinear_where(Call& call) {
  const Value y = where(call[0], real_input(call, 1), real_input(call, 4));
  return quantized_output(call, y, 7, call[1].dtype());
}

Value convert_qgemm(Call& call) {
  const Value b = real_input(call, 3, call.flag("transB") ? 0 : 1);
  Value y = call.apply("Gemm", {real_input(call, 0), b});
  if (call.optional(6)) {
    const Value step = scaled(call[1] * call[4], call.real("alpha", 1));
    y = y + cast(call[6], step.dtype()) * step;
  }
  return call.optional(7) ? quantized_output(call, y, 7, call[0].dtype()) : y;
}

Value convert_matmul_integer_to_float(Call& call) {
  const Value a = real_tensor(call, call[0], call[2], call.optional(4));
  return plus(matmul(a, real_tensor(call, call[1], call[3], call.optional(5))), call.optional(6));
}

Value convert_dynamic_quantize_matmul(Call& call) {
  const auto [q, scale, zero_point] = dynamically_quantized(call[0]);
  return call.apply("com.microsoft.MatMulIntegerToFloat",
                    {q, call[1], scale, call[2], zero_point, call.optional(3), call.optional(4)});
}

int packed_bits(const Call& call) {
  const int64_t bits = call.integer("bits", 4);
  if (bits != 2 && bits != 4 && bits != 8) fail<UnsupportedError>("bits={} is not supported", bits);
  return static_cast<int>(bits);
}

// Each byte of the last axis becomes its fields, the lowest first. No step gives more elements than
// it reads, so constants fold.
Value bit_fields(Value bytes, int bits) {
  if (bytes.dtype() != DType::kUInt8) fail("packed values must be uint8, not {}", bytes.type());
  if (bits == 8) return bytes;
  std::vector<Value> fields;
  for (int shift = 0; shift < 8; shift += bits)
    fields.push_back(elementwise(Op::kShiftRight, {bytes, full_like(bytes, shift)}) &
                     ((1 << bits) - 1));
  return reshape(stack(fields, -1),
                 with_size(bytes.shape(), bytes.rank() - 1, bytes.size(-1) * (8 / bits)));
}

// The same of a matrix, by way of a broadcast, which constant folding leaves alone.
Value lazy_bit_fields(Value bytes, int bits) {
  if (bits == 8 || bytes.dtype() != DType::kUInt8) return bit_fields(bytes, bits);
  const Shape shape = {bytes.size(0), bytes.size(1), 8 / bits};
  const Value shifts = cast(iota(bytes.graph(), shape, 2) * bits, DType::kUInt8);
  const Value fields = elementwise(Op::kShiftRight, {unsqueeze(bytes, 2), shifts});
  return reshape(fields & ((1 << bits) - 1), {shape[0], shape[1] * shape[2]});
}

// One for each scale. Without any, the middle of the range is zero.
Value block_zero_points(Value packed, Value scales, int bits) {
  if (!packed) return full(scales.graph(), {DType::kUInt8, scales.shape()}, 1 << (bits - 1));
  const Size bytes = ceil_div(scales.size(-1) * bits, 8);
  const Value rows = reshape(packed, with_size(scales.shape(), scales.rank() - 1, bytes));
  return slice(bit_fields(rows, bits), -1, 0, scales.size(-1));
}

Value packed_matmul(Value x, std::vector<Value> operands) {
  const Shape outer = sub_shape(x.shape(), 0, x.rank() - 1);
  const Type result{DType::kFloat32, {product(outer), operands.front().size(0)}};
  operands.insert(operands.begin(), flatten(x, x.rank() - 1));
  std::erase(operands, Value());
  Callee callee{.name = std::string(kPackedMatmul), .kind = Callee::Kind::kLibrary};
  for (const Value operand : operands)
    callee.operand_strides.push_back(contiguous_strides(operand.shape()));
  const Value y =
      call(x.graph(), callee, operands, {{result, contiguous_strides(result.shape)}})[0];
  return reshape(y, joined(outer, {result.shape[1]}));
}

Value convert_matmul_nbits(Call& call) {
  call.refuse_flags({"weight_prepacked"});
  const int bits = packed_bits(call);
  const Size columns = call.integer("N");
  const Size depth = call.integer("K");
  const int64_t block = call.integer("block_size");
  const Size blocks = ceil_div(depth, block);
  const Value bytes = reshape(call[1], {columns, floor_div(blocks * block * bits, 8)});
  const Value codes =
      (call.host().policy.keeps_codes_packed ? lazy_bit_fields : bit_fields)(bytes, bits);
  const Value scales = reshape(call[2], {columns, blocks});
  const bool has_real_zeros = call.optional(3) && is_floating(call[3].dtype());
  const Value zeros = has_real_zeros ? reshape(call[3], scales.shape())
                                     : block_zero_points(call.optional(3), scales, bits);

  const Value x = call.ranked(0, 1);
  if (call.host().policy.has_cpu_calls && bits == 4 && block % 8 == 0 && depth != 0 &&
      x.size(-1) == depth && blocks * block == depth && x.dtype() == DType::kFloat32 &&
      scales.dtype() == DType::kFloat32 && !has_real_zeros && !call.optional(4))
    return plus(packed_matmul(x, {bytes, scales, call.optional(3) ? zeros : Value()}),
                call.optional(5));

  Value weight;
  if (has_real_zeros || call.optional(4)) {
    const Value group =
        call.optional(4) ? slice(call[4], 0, 0, depth) : iota(call.graph(), {depth}, 0) / block;
    const auto spread = [&](Value x) { return take(cast(x, scales.dtype()), group, 1); };
    weight = (cast(slice(codes, 1, 0, depth), scales.dtype()) - spread(zeros)) * spread(scales);
  } else {
    weight = slice(dequantize(codes, scales, zeros, {1, block, bits}), 1, 0, depth);
  }
  return matmul(call[0], transpose(weight, 0, 1), call.optional(5));
}

// Only the gathered rows are unpacked, so the table stays as small as it is in the file.
Value convert_gather_block_quantized(Call& call) {
  const int rank = call[0].rank();
  const int gathered = normalize_axis(call.integer("gather_axis", 0), rank);
  int blocked = normalize_axis(call.integer("quantize_axis", 1), rank);
  const bool gathers_first = gathered != blocked;
  if (gathered < blocked) blocked += call[1].rank() - 1;
  const auto rows = [&](int index) {
    const Value x = call.optional(index);
    return x && gathers_first ? take(x, call[1], gathered) : x;
  };

  Value codes = rows(0);
  const Value scales = rows(2);
  Value zeros = rows(3);
  int bits = call.items()[0].bits;
  if (bits == 0) {  // Bytes, which hold several values each.
    bits = packed_bits(call);
    codes = bit_fields(codes, bits);
    zeros = block_zero_points(zeros, scales, bits);
  }
  const Value y =
      dequantize(codes, scales, zeros, {blocked, call.integer("block_size", 128), bits});
  return gathers_first ? y : take(y, call[1], gathered);
}

}  // namespace

OpFamily contrib_quantized_ops() {
  return {"onnxruntime: quantized layers",
          {
              {"com.microsoft.DequantizeLinear",
               [](Call& call) { return find_op("DequantizeLinear")->convert(call); }},
              {"com.microsoft.DynamicQuantizeMatMul", convert_dynamic_quantize_matmul},
              {"com.microsoft.GatherBlockQuantized", convert_gather_block_quantized},
              {"com.microsoft.MatMulIntegerToFloat", convert_matmul_integer_to_float},
              {"com.microsoft.MatMulNBits", convert_matmul_nbits,
               "2, 4 or 8 bits. The arithmetic is in floats, whatever accuracy_level says."},
              {"com.microsoft.QGemm", convert_qgemm},
              {"com.microsoft.QLinearAdd", qlinear_binary<Op::kAdd>},
              {"com.microsoft.QLinearAveragePool",
               [](Call& call) { return qlinear_unary(call, "AveragePool"); }},
              {"com.microsoft.QLinearConcat", convert_qlinear_concat},
              {"com.microsoft.QLinearGlobalAveragePool",
               [](Call& call) { return qlinear_unary(call, "GlobalAveragePool"); }},
              {"com.microsoft.QLinearLeakyRelu",
               [](Call& call) { return qlinear_unary(call, "LeakyRelu"); }},
              {"com.microsoft.QLinearMul", qlinear_binary<Op::kMul>},
              {"com.microsoft.QLinearSigmoid",
               [](Call& call) { return qlinear_unary(call, "Sigmoid"); }},
              {"com.microsoft.QLinearSoftmax", convert_qlinear_softmax},
              {"com.microsoft.QLinearWhere", convert_qlinear_where},
              {"com.microsoft.QuantizeLinear",
               [](Call& call) { return find_op("QuantizeLinear")->convert(call); }},
          }};
}

}  // namespace sluice::onnx
