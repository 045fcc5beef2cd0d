#include "cmdq/format/entry_json.h"

#include <fmt/ranges.h>

#include "cmdq/format/fields.h"

namespace sluice::cmdq {
namespace {

// A function's static, so that the keys are made once.
#define SLUICE_KEYS(prefix)                \
  ([]() -> const OperandKeys& {            \
    static const OperandKeys keys(prefix); \
    return keys;                           \
  }())

// `Kind` for the reader and `const Kind` for the writer.
template <class T, class Kind>
concept Is = std::same_as<std::remove_const_t<T>, Kind>;

constexpr int64_t kLargestSize = std::numeric_limits<int32_t>::max();

template <class Io>
void spm_operand(Io& io, const OperandKeys& keys, auto& operand, Type usual) {
  describe_operand(io, keys, operand, usual);
  if constexpr (Io::kReads) io[keys.bank].integer(0, kLargestSize);
}

void optional_operand(auto& io, const OperandKeys& keys, auto& operand, Type usual) {
  if (io.has(keys, operand)) spm_operand(io, keys, operand, usual);
}

// The operand whose width one of the format's `qbits` fields gives.
template <class Io>
void leading_operand(Io& io, std::string_view width, const OperandKeys& keys, auto& operand) {
  const Type usual = io.width(width, operand.type);
  spm_operand(io, keys, operand, usual);
  if constexpr (Io::kReads) {
    if (bits_of(operand.type) != bits_of(usual))
      io[keys.type].refuse(fmt::format("it disagrees with {}", width));
  }
}

void describe_clamp(auto& io, auto& clamp) {
  io.optional("clamp_low", clamp.low, Clamp{}.low);
  io.optional("clamp_high", clamp.high, Clamp{}.high);
}

void describe_window(auto& outer, auto& window) {
  outer.nested("window", [&](auto& io) {
    io.required("in_h", window.in_h);
    io.required("in_w", window.in_w);
    io.required("kernel_h", window.kernel_h);
    io.required("kernel_w", window.kernel_w);
    io.optional("stride_h", window.stride_h, 1);
    io.optional("stride_w", window.stride_w, 1);
    io.optional("dilation_h", window.dilation_h, 1);
    io.optional("dilation_w", window.dilation_w, 1);
    io.optional("pad_top", window.pad_top);
    io.optional("pad_left", window.pad_left);
    io.optional("counted_top", window.counted_top);
    io.optional("counted_left", window.counted_left);
    io.optional("counted_bottom", window.counted_bottom);
    io.optional("counted_right", window.counted_right);
  });
}

// The format counts elements. A shape is added only where there are several dimensions.
void describe_count(FieldWriter& io, const Dims& shape) {
  io.required("num_elements", shape.product());
  if (shape.size() != 1) io.required("shape", shape);
}

void describe_count(FieldReader& io, Dims& shape) {
  const Value count = io["num_elements"];
  io.optional("shape", shape, Dims{count.integer(1, kLargestSize)});
  double elements = 1;
  for (const int64_t size : shape) elements *= size;
  if (elements != count.number())
    count.refuse(fmt::format("{} is not the size of the shape [{}]", count.integer(),
                             fmt::join(shape, ", ")));
}

// The format gives a vector's length. Rows are added, and a shape if they have several dimensions.
void describe_rows(FieldWriter& io, const Dims& shape) {
  io.required("length", shape.back());
  if (shape.size() > 1) io.required("rows", shape.product() / std::max<int64_t>(shape.back(), 1));
  if (shape.size() > 2) io.required("shape", shape);
}

void describe_rows(FieldReader& io, Dims& shape) {
  const int64_t length = io["length"].integer(1, kLargestSize);
  const int64_t rows = io["rows"] ? io["rows"].integer(1, kLargestSize) : 1;
  io.optional("shape", shape, io["rows"] ? Dims{rows, length} : Dims{length});
  double elements = 1;
  for (const int64_t size : shape) elements *= size;
  if (shape.empty() || shape.back() != length || elements != double(rows) * length)
    io["shape"].refuse("it disagrees with rows and length");
}

template <class Io>
void describe_range(Io& io, auto& range) {
  io.required("t_start", range.t_start);
  io.required("t_len", range.t_len);
  io.optional("d_start", range.d_start, Io::kReads ? 0 : -1);  // Always written.
  io.optional("d_len", range.d_len);
}

// The cached tokens that an attention entry works on, for the format's readers. Ours has
// chunk_start.
void label_range(FieldReader&, const Entry&, int64_t, int64_t) {}
void label_range(FieldWriter& io, const Entry& entry, int64_t tokens, int64_t width) {
  if (entry.chunk_start < 0) return;
  const CacheTransfer range{
      .t_start = entry.chunk_start, .t_len = int32_t(tokens), .d_len = int32_t(width)};
  io.nested("kv_range_desc", [&](auto& inner) { describe_range(inner, range); });
}

void describe_command(auto& io, auto& entry, Is<Control> auto& control) {
  if (entry.opcode == Opcode::kBarrier) io.required("wait_for", control.wait_for);
}

void describe_command(auto& io, auto& entry, Is<Transfer> auto& transfer) {
  io.required("tensor_role", transfer.role);
  describe_count(io, transfer.shape);
  leading_operand(io, "qbits", SLUICE_KEYS("spm"), transfer.spm);
  describe_operand(io, SLUICE_KEYS("dram"), transfer.dram, transfer.spm.type);
  io.optional("stride_bytes", transfer.stride_bytes);
  if (entry.opcode == Opcode::kGather) {
    spm_operand(io, SLUICE_KEYS("index"), transfer.index, Type::kInt32);
    io.required("table_rows", transfer.table_rows);
  }
}

template <class Io>
void describe_command(Io& io, auto& entry, Is<CacheTransfer> auto& cache) {
  const bool stores = entry.opcode == Opcode::kKvStore;
  if constexpr (Io::kReads) io["head_id"].integer(0, kLargestSize);
  if constexpr (!Io::kReads) io.required("tensor_role", Role::kKv);
  io.required("kv_kind", cache.kind);
  leading_operand(io, "qbits_kv", SLUICE_KEYS("spm"), cache.spm);
  if (stores) {
    io.required("dram_base_addr", cache.base);
    describe_range(io, cache);
  } else {
    io.optional("dram_base_addr", cache.base);
  }
  if (!stores || !Io::kReads)
    io.nested("kv_range_desc", [&](auto& inner) { describe_range(inner, cache); });
  io.optional("t_max", cache.t_max);
  io.optional("head_dim", cache.head_dim);
  io.optional("at_position", cache.at_position);
  io.label("kv_layout_id", cache.layout_id, 0);
}

template <class Io>
void describe_command(Io& io, auto& entry, Is<Product> auto& product) {
  io.required("te_id", entry.unit);
  io.required("m", product.m);
  io.required("n", product.n);
  io.required("k", product.k);
  leading_operand(io, "qbits_activation", SLUICE_KEYS("ifm"), product.ifm);
  leading_operand(io, "qbits_weight", SLUICE_KEYS("wgt"), product.wgt);
  spm_operand(io, SLUICE_KEYS("ofm"), product.ofm, product.ifm.type);
  optional_operand(io, SLUICE_KEYS("partial"), product.partial, Type::kFloat32);
  optional_operand(io, SLUICE_KEYS("bias"), product.bias, Type::kFloat32);
  optional_operand(io, SLUICE_KEYS("scales"), product.scales, Type::kFloat32);
  optional_operand(io, SLUICE_KEYS("zero_points"), product.zero_points, Type::kFloat32);
  optional_operand(io, SLUICE_KEYS("row_scales"), product.row_scales, Type::kFloat32);
  io.optional("group_size", product.group_size);
  io.optional("alpha", product.alpha, 1);
  describe_clamp(io, product.clamp);
  io.optional("same_weights", product.same_weights);
  io.optional("useful_k", product.useful_k);
  if constexpr (!Io::kReads) {
    if (entry.opcode == Opcode::kGemm) return;
    const bool keys = entry.opcode == Opcode::kQkt;
    io.required("tensor_role", keys ? Role::kK : Role::kV);
    label_range(io, entry, keys ? product.n : product.k, keys ? product.k : product.n);
  }
}

void describe_command(auto& io, auto& entry, Is<Vector> auto& vector) {
  io.required("ve_id", entry.unit);
  describe_rows(io, vector.shape);
  leading_operand(io, "qbits_activation", SLUICE_KEYS("in"), vector.in);
  spm_operand(io, SLUICE_KEYS("out"), vector.out, vector.in.type);
  optional_operand(io, SLUICE_KEYS("in2"), vector.in2, vector.in.type);
  optional_operand(io, SLUICE_KEYS("in3"), vector.in3, vector.in.type);
  optional_operand(io, SLUICE_KEYS("scales"), vector.scales, Type::kFloat32);
  optional_operand(io, SLUICE_KEYS("state"), vector.state, Type::kFloat32);
  io.optional("alpha", vector.alpha, 1);
  io.optional("beta", vector.beta);
  io.optional("eps", vector.eps, Vector{}.eps);
  describe_clamp(io, vector.clamp);
  if (info(entry.opcode).form == Form::kWindow) describe_window(io, vector.window);
  io.optional("causal_offset", vector.causal_offset);
  io.optional("causal_window", vector.causal_window);
  io.optional("at_position", vector.at_position);
  io.optional("first", vector.first);
  io.optional("interleaved", vector.interleaved);
  if (entry.opcode == Opcode::kSoftmax) label_range(io, entry, vector.shape.back(), 0);
}

void describe_command(auto& io, auto& entry, Is<Move> auto& move) {
  io.required("shape", move.shape);
  leading_operand(io, "qbits", SLUICE_KEYS("out"), move.out);
  if (entry.opcode != Opcode::kFill) spm_operand(io, SLUICE_KEYS("in"), move.in, move.out.type);
  if (entry.opcode == Opcode::kIm2col) describe_window(io, move.window);
  io.optional("value", move.value);
}

void describe_command(auto& io, auto&, Is<HostCall> auto& call) {
  io.required("function", call.function);
  io.optional("reducer", call.reducer);
  io.optional("axes", call.axes);
  describe_ports(io, "inputs", call.inputs);
  describe_ports(io, "outputs", call.outputs);
}

void describe_entry(auto& io, auto& entry) {
  io.optional("head_id", entry.head, -1);
  std::visit([&](auto& command) { describe_command(io, entry, command); }, entry.command);
  io.optional("chunk_start", entry.chunk_start, -1);
  io.label("tile_id", entry.tile, -1);
}

#undef SLUICE_KEYS

}  // namespace

void write_command(Json& object, const Entry& entry) {
  FieldWriter io(object);
  describe_entry(io, entry);
}

void read_command(const Value& object, Entry& entry) {
  entry.command = blank_command(entry.opcode);
  FieldReader io(object);
  describe_entry(io, entry);
}

}  // namespace sluice::cmdq
