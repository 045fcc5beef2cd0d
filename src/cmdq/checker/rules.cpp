#include "cmdq/checker/rules.h"

#include <algorithm>
#include <cmath>

#include "cmdq/format/access.h"
#include "support/error.h"

namespace sluice::cmdq {
namespace {

constexpr int64_t kMaxCommandElements = (int64_t{1} << 31) - 1;

void need_positive(std::string_view name, int64_t value) {
  if (value <= 0) fail("{} is {}, but must be positive", name, value);
}

void need_natural(std::string_view name, int64_t value) {
  if (value < 0) fail("{} is {}, but can't be negative", name, value);
}

void need_operand(std::string_view name, const Operand& operand) {
  if (!operand) fail("it has no {}_bank", name);
}

void need_shape(const Dims& shape) {
  if (shape.empty() || shape.product() == 0) fail("its shape has no elements");
  if (shape.product() > kMaxCommandElements) fail("it has over 2^31 - 1 elements");
}

void need_same_type(const Operand& from, const Operand& to) {
  if (from.type != to.type) fail("it can't convert {} to {}", name_of(from.type), name_of(to.type));
}

void need_width(std::string_view name, Type type, const std::vector<int>& offered) {
  if (!is_float(type) && !std::ranges::count(offered, bits_of(type)))
    fail("{} is {}, but the hardware has {}", name, bits_of(type), fmt::join(offered, ", "));
}

void need_unit(std::string_view name, int64_t unit, int64_t count) {
  if (unit < 0 || unit >= count)
    fail("{} is {}, but the hardware has {} such engines", name, unit, count);
}

void check_window(const Window& window, const Dims& shape) {
  if (shape.size() != 3) fail("its shape must be [out_h, out_w, channels]");
  need_natural("the window's input size", std::min(window.in_h, window.in_w));
  need_positive("the kernel size", std::min(window.kernel_h, window.kernel_w));
  need_positive("the stride", std::min(window.stride_h, window.stride_w));
  need_positive("the dilation", std::min(window.dilation_h, window.dilation_w));
  Dims{shape[0], shape[1], shape[2], window.kernel_h, window.kernel_w}.product();
}

struct CommandRules {
  const Entry& entry;
  const Hardware& hardware;

  void operator()(const Control&) const {}

  void operator()(const Transfer& transfer) const {
    need_shape(transfer.shape);
    need_operand("spm", transfer.spm);
    need_same_type(transfer.dram, transfer.spm);
    if (transfer.dram.bank != kDram) fail("its DRAM side is in SPM");
    if (bool(transfer.index) != (entry.opcode == Opcode::kGather))
      fail("a gather, and only a gather, has an index");
    if (!transfer.index) return;
    need_positive("table_rows", transfer.table_rows);
    if (transfer.index.type != Type::kInt32) fail("its index must be int32");
  }

  void operator()(const CacheTransfer& cache) const {
    need_operand("spm", cache.spm);
    need_width("qbits_kv", cache.spm.type, hardware.widths.kv);
    if (cache.kind != Role::kK && cache.kind != Role::kV) fail("kv_kind must be k or v");
    need_natural("head_id", entry.head);
    need_natural("t_start", cache.t_start);
    need_natural("d_start", cache.d_start);
    need_positive("t_len", cache.t_len);
    need_positive("d_len", cache.d_len);
    const int64_t tokens = int64_t{cache.t_start} + cache.t_len;
    const int64_t width = int64_t{cache.d_start} + cache.d_len;
    Dims{entry.head + int64_t{1}, std::max<int64_t>(tokens, cache.t_max),
         std::max<int64_t>(width, cache.head_dim)}
        .product();
    if (cache.t_max == 0 && cache.head_dim == 0 && !cache.at_position) return;
    if (tokens > cache.t_max) fail("it reaches token {} of a cache of {}", tokens, cache.t_max);
    if (width > cache.head_dim)
      fail("it reaches element {} of a head of {}", width, cache.head_dim);
  }

  void operator()(const Product& product) const {
    need_unit("te_id", entry.unit, hardware.num_te);
    need_positive("m", product.m);
    need_positive("n", product.n);
    need_positive("k", product.k);
    need_natural("group_size", product.group_size);
    need_operand("ifm", product.ifm);
    need_operand("wgt", product.wgt);
    need_operand("ofm", product.ofm);
    need_width("qbits_activation", product.ifm.type, hardware.widths.activation);
    // In attention the second operand is keys or values, from the cache or just computed.
    const auto is_offered = [&](const std::vector<int>& widths) {
      return entry.opcode != Opcode::kGemm && std::ranges::count(widths, bits_of(product.wgt.type));
    };
    if (!is_offered(hardware.widths.kv) && !is_offered(hardware.widths.activation))
      need_width("qbits_weight", product.wgt.type, hardware.widths.weight);
    if (product.ifm.type == Type::kInt32 || product.wgt.type == Type::kInt32)
      fail("a TE multiplies integers of up to 16 bits");
    const bool bare = product.ofm.type == Type::kInt32 ||
                      (product.partial && product.partial.type == Type::kInt32);
    if (bare && (product.groups() > 1 || is_float(product.ifm.type) || is_float(product.wgt.type)))
      fail("int32 partial sums need integer operands in one group");
  }

  void operator()(const Vector& vector) const {
    need_unit("ve_id", entry.unit, hardware.num_ve);
    need_shape(vector.shape);
    need_operand("in", vector.in);
    need_operand("out", vector.out);
    need_natural("causal_window", vector.causal_window);
    const Form form = info(entry.opcode).form;
    if (form == Form::kWindow) check_window(vector.window, vector.shape);
    if (form == Form::kTernary || form == Form::kRotary) need_operand("in3", vector.in3);
    if (form == Form::kTernary || form == Form::kRotary || entry.opcode == Opcode::kDepthwise)
      need_operand("in2", vector.in2);
    if (form == Form::kRotary && vector.shape.back() % 2) fail("its length must be even");
  }

  void operator()(const Move& move) const {
    need_shape(move.shape);
    need_operand("out", move.out);
    if (entry.opcode == Opcode::kFill) return;
    need_operand("in", move.in);
    need_same_type(move.in, move.out);
    if (entry.opcode == Opcode::kIm2col) check_window(move.window, move.shape);
  }

  void operator()(const HostCall& call) const {
    const size_t wanted = call.function == HostCall::kEpilogue ? 0 : 1;
    if (call.outputs.size() != wanted)
      fail("it has {} outputs, not {}", call.outputs.size(), wanted);
  }
};

void check_placement(const Access& access, const Hardware::Spm& spm) {
  const Operand& operand = access.operand;
  if (operand.bank < 0 || operand.bank >= spm.num_banks)
    fail("{}_bank is {}, but the hardware has {} banks", access.name, operand.bank, spm.num_banks);
  if (access.end() > spm.bank_size_bytes) {
    fail("{} takes bytes {} to {} of bank {}, which has {}", access.name, operand.offset,
         access.end(), operand.bank, spm.bank_size_bytes);
  }
  for (const int64_t alignment : {bytes_of(operand.type, 1), spm.spm_alignment_bytes})
    if (operand.offset % alignment)
      fail("{}_offset {} is not aligned to {} bytes", access.name, operand.offset, alignment);
}

// Only the move engine and DMA rearrange data; TEs and VEs stream it.
void check_contiguity(const Entry& entry, const Access& access) {
  const Engine engine = engine_of(entry.opcode);
  const std::string_view name = access.name;
  const auto streams = [&](int axis) {
    return access.shape[axis] == 1 || access.operand.strides[axis] <= 1;
  };
  const bool per_row =
      name == "state" || (name == "out" && info(entry.opcode).form == Form::kReduce);
  if (engine == Engine::kVector && !per_row && !streams(access.shape.size() - 1))
    fail("{} must have a stride of 1 or 0 along the vector", name);
  if (engine == Engine::kTensor && (name == "ifm" || name == "ofm") && !streams(1))
    fail("the rows of {} must be contiguous", name);
  if (name == "wgt" && !streams(0) && !streams(1)) fail("wgt must be contiguous along k or n");
}

bool share_a_byte(const Access& a, const Access& b) {
  if (a.operand.bank != b.operand.bank || a.end() <= b.operand.offset ||
      b.end() <= a.operand.offset)
    return false;
  const int64_t base = std::min(a.operand.offset, b.operand.offset);
  std::vector<bool> used(std::max(a.end(), b.end()) - base);
  const auto at = [&](int64_t offset) { return used.begin() + (offset - base); };
  bool shared = false;
  for_each_byte_range(a, [&](int64_t begin, int64_t end) { std::fill(at(begin), at(end), true); });
  for_each_byte_range(b, [&](int64_t begin, int64_t end) {
    shared = shared || std::find(at(begin), at(end), true) != at(end);
  });
  return shared;
}

void check_output(const Entry& entry, const Access& output, const std::vector<Access>& accesses) {
  if (bytes_of(output.operand.type, output.shape.product()) > output.end() - output.operand.offset)
    fail("{} writes some elements twice", output.name);
  // A vector command or the host may work in place, and a product may add to its own output.
  if (engine_of(entry.opcode) == Engine::kVector || entry.opcode == Opcode::kHostCall) return;
  for (const Access& input : accesses) {
    if (!input.writes && std::string_view(input.name) != "partial" && share_a_byte(input, output))
      fail("{} overlaps {} in bank {}", output.name, input.name, output.operand.bank);
  }
}

}  // namespace

void check_view(std::string_view name, const Operand& operand, const Dims& shape) {
  if (operand.offset < 0 || operand.skip < 0) fail("{} has a negative offset", name);
  if (!operand.strides.empty() && operand.strides.size() != shape.size())
    fail("{} has {} strides for {} dimensions", name, operand.strides.size(), shape.size());
  if (!std::isfinite(operand.scale) || operand.scale == 0)
    fail("{} has a scale of {}", name, operand.scale);
  if (operand.zero_point < -(1 << 20) || operand.zero_point > 1 << 20)
    fail("{} has a zero point of {}, beyond 2^20", name, operand.zero_point);
}

void check_entry(const Entry& entry, const Hardware& hardware, int64_t max_position) {
  if (entry.command.index() != blank_command(entry.opcode).index())
    fail("its fields are those of another opcode");
  std::visit(CommandRules{entry, hardware}, entry.command);
  const std::vector<Access> accesses = accesses_of(entry, max_position);
  for (const Access& access : accesses) {
    check_view(access.name, access.operand, access.shape);
    check_contiguity(entry, access);
    if (std::string_view(access.name) == "dram") continue;
    check_placement(access, hardware.spm);
    if (access.shape.product() > kMaxCommandElements)
      fail("{} has over 2^31 - 1 elements", access.name);
  }
  for (const Access& access : accesses)
    if (access.writes) check_output(entry, access, accesses);
}

}  // namespace sluice::cmdq
