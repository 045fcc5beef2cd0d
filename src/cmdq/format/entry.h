#pragma once

#include <cstdint>
#include <limits>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "cmdq/format/opcode.h"
#include "cmdq/format/operand.h"

// The commands of a queue and what each computes. Shapes are given in brackets. A command reads all
// of its inputs before it writes, so a vector command's output may overlay an input.
namespace sluice::cmdq {

using EntryId = int32_t;  // A position in the queue.

enum class Role : uint8_t { kActivation, kWeight, kKv, kEmbedding, kAux, kQ, kK, kV };

// Bounds on a result, as real numbers, applied before it is quantized. ReLU is {.low = 0}.
struct Clamp {
  float low = -std::numeric_limits<float>::infinity();
  float high = std::numeric_limits<float>::infinity();

  template <class Real>
  Real operator()(Real value) const {
    return std::min<Real>(std::max<Real>(value, low), high);
  }
  bool operator==(const Clamp&) const = default;
};

// A 2-D window that slides over an input of [in_h, in_w, channels]. Tap (i, j) of output (y, x) is
// input (y * stride_h + i * dilation_h - pad_top, x * stride_w + j * dilation_w - pad_left).
// A tap outside the input is padding.
struct Window {
  int32_t in_h = 1, in_w = 1;
  int32_t kernel_h = 1, kernel_w = 1;
  int32_t stride_h = 1, stride_w = 1;
  int32_t dilation_h = 1, dilation_w = 1;
  int32_t pad_top = 0, pad_left = 0;
  // Average pooling divides by the taps that lie in the input or this far outside it.
  int32_t counted_top = 0, counted_left = 0, counted_bottom = 0, counted_right = 0;

  // The input row and column of a tap, which may be padding.
  int64_t row(int64_t y, int64_t i) const { return y * stride_h + i * dilation_h - pad_top; }
  int64_t column(int64_t x, int64_t j) const { return x * stride_w + j * dilation_w - pad_left; }
  bool holds(int64_t y, int64_t x) const { return y >= 0 && y < in_h && x >= 0 && x < in_w; }
  int64_t taps() const { return int64_t{kernel_h} * kernel_w; }
  bool operator==(const Window&) const = default;
};

// NOP, BARRIER, END.
struct Control {
  std::vector<EntryId> wait_for;  // A barrier holds back every later entry until these are done.
  bool operator==(const Control&) const = default;
};

// Loads, stores and gathers copy bits, so both sides have one type. Each run that is contiguous on
// both sides pays for the aligned DRAM blocks that it touches.
struct Transfer {
  Role role = Role::kActivation;
  Dims shape;
  Operand dram{.bank = kDram};  // [shape]
  Operand spm;                  // [shape]
  // A gather takes row i from row index[i] of a table. Negative indices count from its end.
  Operand index;  // [shape[0]], int32
  int64_t table_rows = 0;
  int64_t stride_bytes = 0;  // Of a plain 1.0 file. It gives no row length, so nothing uses it.
  bool operator==(const Transfer&) const = default;
};

// KV_LOAD_TILE, KV_STORE_TILE: tokens of one head of a cache of [heads, t_max, head_dim], which
// starts at `base` and has the type of `spm`. The head is the entry's.
struct CacheTransfer {
  Role kind = Role::kK;  // kK or kV.
  int64_t base = 0;
  int32_t t_max = 0, head_dim = 0;  // 0 in a plain 1.0 file, which gives no layout.
  int32_t t_start = 0, t_len = 0;
  int32_t d_start = 0, d_len = 0;
  Operand spm;               // [t_len, d_len]
  bool at_position = false;  // `t_start` counts from the position, and padding is left out.
  int32_t layout_id = 0;
  bool operator==(const CacheTransfer&) const = default;
};

// TE commands. With integer operands, for each group g of `group_size` steps along k:
//   sum[g] = the sum of (ifm - its zero point) * (wgt - its zero point - zero_points[g]), exactly
//   y      = alpha * the sum over g of sum[g] * ifm.scale * wgt.scale * scales[g]
//   ofm    = clamp(y + bias)
// To accumulate over k, pass an earlier `ofm` as `partial`; the two may be the same memory. An
// int32 `ofm` takes the bare sum and an int32 `partial` is added to it, so the split of k changes
// no bit; that needs one group. A float32 `partial` is added to y. If ifm or wgt is a float, sums
// are float32.
struct Product {
  int32_t m = 0, n = 0, k = 0;
  Operand ifm;          // [m, k], contiguous along k.
  Operand wgt;          // [k, n], contiguous along either. Without strides TE_QKT_TILE has {1, k}.
  Operand ofm;          // [m, n], contiguous along n.
  Operand partial;      // [m, n]
  Operand bias;         // [n]
  Operand scales;       // [groups, n]
  Operand zero_points;  // [groups, n]
  int32_t group_size = 0;  // 0 for one group.
  float alpha = 1;
  Clamp clamp;
  // More rows for the weights of the TE's last command, which a weight-stationary array may hold.
  bool same_weights = false;
  Operand row_scales;    // [m]. They multiply y, as `scales` do, for an ifm that is scaled by row.
  int32_t useful_k = 0;  // If not 0, all but so many weights of each column are only padding.

  int64_t groups() const { return group_size ? ceil_div(k, group_size) : 1; }
  bool operator==(const Product&) const = default;
};

// VE commands work on real numbers in float32; element-wise ones that write int32 use float64, so
// that indices stay exact. The last axis of `shape` is the vector, along which every operand has
// stride 1 or 0; the others count rows. Operands have [shape] unless noted.
//   kUnary    out = f(in)
//   kBinary   out = f(in, in2), or f(in, beta) without in2
//   kTernary  out = f(in, in2, in3)
//   kNorm     out = normalized(in, eps) * in2 + in3; in2 and in3 are optional and have [length]
//   kSoftmax  out = softmax(x), where x = alpha * in + in2; in2 is optional. A row that is masked
//             whole gives zeros. With `state` it is one step of an online softmax:
//               max' = max(max, x...)   out = exp(x - max')   rescale = exp(max - max')
//               sum' = sum * rescale + the sum of out
//   kRotary   out = in * in2 + turned(in) * in3, where turned((a, b)) = (-b, a) for the two halves
//             of a row, or for each pair of neighbours if `interleaved`
//   kReduce   out[shape less its last axis] = alpha * the sum, maximum, minimum or peak of each
//   row,
//             or the position of its first extreme. NaN is the most extreme.
//   kWindow   shape is [out_h, out_w, channels] and `in` has [in_h, in_w, channels]. Depthwise
//             convolution gives the sum of in * in2[kernel_h, kernel_w, channels], times
//             scales[channels], plus in3[channels]; the last two are optional.
// A clamp costs one more pass, unless the saturation of `out` implies it.
struct Vector {
  Dims shape;
  Operand in, in2, in3, out;
  Operand scales;
  Operand state;  // [shape less its last axis, 3], float32: max, sum, rescale. Updated in place.
  float alpha = 1, beta = 0, eps = 1e-5f;
  Clamp clamp;
  Window window;
  // Softmax keeps element j of row i (the last axis but one) only if j <= i + causal_offset, plus
  // the position if `at_position`.
  std::optional<int32_t> causal_offset;
  int32_t causal_window = 0;  // If not 0, it keeps only the last this many of those.
  bool at_position = false;
  bool first = false;  // `state` is not read: it starts from max = -infinity and sum = 0.
  bool interleaved = false;
  bool operator==(const Vector&) const = default;
};

// Moves inside SPM copy bits between views of one type, with any strides.
//   kCopy    out[shape] = in[shape], which transposes, slices or broadcasts
//   kFill    out[shape] = value
//   kIm2col  shape is [out_h, out_w, channels]. out[out_h, out_w, kernel_h, kernel_w, channels]
//            takes the taps of in[in_h, in_w, channels], and `value` for padding.
struct Move {
  Dims shape;
  Operand in, out;
  Window window;
  float value = 0;  // A real number, quantized as `out` says.
  bool operator==(const Move&) const = default;
};

// A tensor that the host writes to DRAM or reads from it, converting as `data` says.
struct Port {
  std::string name;
  std::string dtype;  // The host's, as NumPy names it: "float32", "int64", "bool"...
  std::vector<int64_t> shape;
  Operand data{.bank = kDram};  // Without strides the rank is free.
  bool operator==(const Port&) const = default;
};

// The shape that goes with the strides of a port: its own, or one axis if it has none.
Dims layout_of(const Port& port);

// An op that the NPU lacks. The host reads the inputs, computes, and writes the output.
struct HostCall {
  // The program's epilogue takes the inputs. It has no output in DRAM.
  static constexpr std::string_view kEpilogue = "epilogue";

  std::string function;       // An op of the graph IR.
  std::string reducer;        // Of a reduction or scan, or how a scatter combines.
  std::vector<int32_t> axes;  // Of the first two. For a gather or scatter, what each axis follows.
  std::vector<Port> inputs, outputs;
  bool operator==(const HostCall&) const = default;
};

using Command = std::variant<Control, Transfer, CacheTransfer, Product, Vector, Move, HostCall>;

// The kind of command that goes with an opcode.
Command blank_command(Opcode opcode);

struct Entry {
  Opcode opcode = Opcode::kNop;
  int32_t layer = -1;         // An index into Queue::layers, or -1.
  int32_t unit = 0;           // Which TE or VE.
  std::vector<EntryId> deps;  // deps_before.
  Command command;
  int32_t tile = -1;  // The compiler's tile, for traces.
  int32_t head = -1;  // Needed by KV entries, and a label on the rest of attention.
  // Set on entries that work on the cached tokens from this one on. Such an entry is skipped while
  // the context is no longer than that. Otherwise its token axis is cut to the context: t_len of
  // KV_LOAD_TILE, n of TE_QKT_TILE, the length of VE_SOFTMAX_TILE and k of TE_AV_TILE. Strides
  // stay.
  int32_t chunk_start = -1;

  template <class Kind>
  const Kind& as() const {
    return std::get<Kind>(command);
  }
  bool operator==(const Entry&) const = default;
};

// One run of a decoder's queue.
struct Step {
  int64_t position = 0;  // Tokens in the cache before the run.
  int64_t tokens = 0;    // Tokens that the run adds, without padding.
  int64_t context() const { return position + tokens; }
};

// The strides of `wgt`, spelled out.
Dims weight_strides(const Product& product, Opcode opcode);

// Whether `resolve` can change the entry.
bool follows_position(const Entry& entry);

// Whether the entry has nothing to do at a step.
bool is_skipped(const Entry& entry, Step step);

// The entry as it runs at a step, with nothing left that follows the position, and without its
// dependencies. A skipped entry becomes a NOP.
Entry resolve(const Entry& entry, Step step);

// A KV entry as the plain transfer that it amounts to.
Transfer as_transfer(const Entry& entry);

}  // namespace sluice::cmdq
