// Small codes in words. Groups of codes are numbers in some radix, whose bits lie end to end.

#include "onnx/ops/common.h"

namespace sluice::onnx {
namespace {

struct CodeGroups {
  explicit CodeGroups(const Call& call) {
    const int64_t bits = call.integer("bits", 0);
    if (call.has("bits") && (bits < 1 || bits > 8)) fail("its bits is {}", bits);
    radix = call.has("bits") ? int64_t{1} << bits : call.integer("radix");
    const int64_t count = call.has("bits") ? 1 : call.integer("group_size");
    if (radix < 2 || radix > 256 || count < 1) fail("its radix or group_size is out of range");
    Size power = 1;
    for (int64_t i = 0; i < count; ++i, power = power * radix) powers.push_back(power.value());
    width = std::bit_width(static_cast<uint64_t>(power.value() - 1));
  }

  Size size() const { return std::ssize(powers); }
  Value place_values(Graph& graph) const { return size_vector(graph, to_shape(powers)); }

  int64_t radix, width;
  Ints powers;
};

// The last axis as [count, size], cut or padded with zeros.
Value regrouped(Value x, const Size& count, const Size& size) {
  const int last = x.rank() - 1;
  const Shape none(x.rank());
  return reshape(pad(x, none, with_size(none, last, count * size - x.size(last))),
                 joined(sub_shape(x.shape(), 0, last), {count, size}));
}

Value last_two_as_one(Value x) {
  return reshape(x, joined(sub_shape(x.shape(), 0, x.rank() - 2), {x.size(-2) * x.size(-1)}));
}

// Reads numbers of `from` bits as `count` numbers of `to` bits.
Value repacked(Value numbers, int64_t from, const Size& count, int64_t to) {
  const auto places = [&](int64_t width) { return iota(numbers.graph(), {width}, 0); };
  const Value bits = elementwise(Op::kShiftRight, {unsqueeze(numbers, -1), places(from)}) & 1;
  const Value fields = regrouped(last_two_as_one(bits), count, to);
  return sum(elementwise(Op::kShiftLeft, {fields, places(to)}), {-1}, false);
}

Value convert_pack(Call& call) {
  const CodeGroups groups(call);
  const int axis = call.axis(call[0].rank(), -1);
  const DType word = element_type(call.integer("output_type", 2)).dtype;
  const int64_t word_bits = 8 * size_of(word);
  const Value codes = move_axis(as_index(call[0]), axis, -1);
  const Size count = ceil_div(codes.size(-1), groups.size());
  const Value digits = regrouped(codes, count, groups.size());
  const Value numbers = sum(digits * groups.place_values(call.graph()), {-1}, false);
  const Value words =
      repacked(numbers, groups.width, ceil_div(count * groups.width, word_bits), word_bits);
  return move_axis(cast(words, word), -1, axis);
}

Value convert_unpack(Call& call) {
  const CodeGroups groups(call);
  const int axis = call.axis(call[0].rank(), -1);
  const int64_t word_bits = 8 * size_of(call[0].dtype());
  const Value words = move_axis(as_index(call[0]), axis, -1);
  const Size count = ceil_div(call.size(1), groups.size());
  if (!call.known().equal(words.size(-1), ceil_div(count * groups.width, word_bits)))
    fail("{} doesn't hold {} codes", call[0].type(), call.size(1));
  const Value numbers = unsqueeze(repacked(words, word_bits, count, groups.width), -1);
  const Value codes = last_two_as_one(numbers / groups.place_values(call.graph()) % groups.radix);
  return move_axis(cast(slice(codes, -1, 0, call.size(1)), DType::kUInt8), -1, axis);
}

}  // namespace

OpFamily packing_ops() { return {"Packing", {{"Pack", convert_pack}, {"Unpack", convert_unpack}}}; }

}  // namespace sluice::onnx
