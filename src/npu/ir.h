#pragma once

#include <algorithm>
#include <optional>
#include <string>
#include <vector>

#include "cmdq/format/entry.h"
#include "cmdq/format/queue.h"
#include "npu/view.h"
#include "sluice/tensor.h"

// The NPU IR: layers that each have a lowering template. Every tensor is a row-major matrix (a
// feature map has a row for each pixel), and a layer reads its inputs through views.
namespace sluice::npu {

using TensorId = int;
inline constexpr TensorId kNoTensor = -1;

// An element stands for (element - zero_point) * scale.
struct Format {
  cmdq::Type type = cmdq::Type::kFloat32;
  float scale = 1;
  int32_t zero_point = 0;

  int bits() const { return cmdq::bits_of(type); }
  int64_t bytes(int64_t count) const { return cmdq::bytes_of(type, count); }
  bool is_float() const { return cmdq::is_float(type); }
  bool operator==(const Format&) const = default;
};

// How a QDQ model quantized a constant.
struct GivenScales {
  cmdq::Type type;
  std::vector<float> scales, zero_points;  // For signed integers.
  Ints shape;                              // Of the constant.
  int axis = 0;
  int64_t block_size = 0;

  // Which scale applies to an element of the constant.
  int64_t index_of(int64_t element) const;
};

struct IrTensor {
  enum class Kind : uint8_t { kIntermediate, kInput, kConstant };

  std::string name;
  Kind kind = Kind::kIntermediate;
  int64_t rows = 1, cols = 1;
  bool integral = false;  // Indices and booleans.
  bool is_output = false;
  std::string statistic;  // Its key in a Calibration.
  Tensor data;            // Of a constant, as the model has it.
  std::optional<GivenScales> given_scales;
  std::optional<Format> given_format;  // Of an activation in a QDQ model.

  // From QuantizationAnnotator.
  Format format;
  int64_t address = -1;  // Of a constant, in DRAM.

  int64_t numel() const { return rows * cols; }
  int64_t bytes() const { return format.bytes(numel()); }
  bool is_constant() const { return kind == Kind::kConstant; }
};

// A tensor as a layer sees it. Null for an absent input.
struct Ref {
  TensorId tensor = kNoTensor;
  View view;
  std::string statistic;  // Of the viewed part, which may have a narrower range than the whole.

  explicit operator bool() const { return tensor != kNoTensor; }
  Ref with(View other) const { return {tensor, std::move(other), statistic}; }
};

// One head of a KV cache.
struct CachedHead {
  Format key, value;
  int64_t key_base = 0, value_base = 0;  // As cmdq::CacheTransfer counts them.
  int64_t key_step = 0, value_step = 0;  // From one sequence of a batch to the next.
  // If set, each token's row of levels ends with its own step and lowest value, in float16. A VE
  // restores keys and values to these two formats.
  std::optional<std::pair<Format, Format>> restored;

  // In elements: of a row of `size` values, and where its range starts.
  int64_t row_width(int64_t size) const {
    return restored ? range_start(size) + 32 / key.bits() : size;
  }
  int64_t range_start(int64_t size) const { return round_up(size, 16 / key.bits()); }
};

// The tokens that a head has room for, so that each head starts on a byte at any width.
inline int64_t cache_rows(int64_t tokens) { return round_up(tokens, 4); }

// What a decoder's attention does beyond the graph IR's.
struct AttentionTraits {
  float cap = 0;       // If not 0, scores become cap * tanh(score / cap).
  int64_t window = 0;  // If not 0, a query sees this many keys, its own the last.
  bool operator==(const AttentionTraits&) const = default;
};

struct Attention {
  bool causal = false;
  AttentionTraits traits;
  int64_t cache_tokens = 0;  // If not 0, the keys and values are appended to a cache this long.
  Format scores;
  std::vector<Format> probabilities;  // For each query head.
  std::vector<CachedHead> cache;      // For each key head.
  // [key heads, D]. Where heads are restored, it divides the keys and multiplies the queries.
  TensorId key_factors = kNoTensor;
};

struct Layer {
  // The shapes of the views in `inputs`, and the matrix that comes out.
  enum class Kind : uint8_t {
    kGemm,       // x [M..., K], weights [N, K], bias [N], row scales [M]     -> M x N
    kConv,       // x [B, H, W, C], weights [N, kh, kw, C / groups], bias [N] -> pixels x N
    kWindow,     // Pooling, or depthwise convolution with inputs as kConv's  -> pixels x C
    kMatMul,     // a [B..., M, K], b [B..., K, N]                            -> B * M x N
    kAttention,  // q [B, H, L, D], k, v [B, G, S, D or E], mask [B, H, L, S] -> B * L x H * E
    kVector,  // Inputs of one shape, whose last `column_axes` make a row  -> as cmdq::Vector says
    kCopy,    // Parts side by side, each a matrix of `column_axes` -> the same, row-major
    kGather,  // table [R, ...], indices [I...]                            -> I x the rest
    kHost,    // Dense inputs in DRAM, as `host` describes them      -> the same
  };

  std::string name;  // Unique.
  std::string op_type;
  Kind kind = Kind::kVector;
  std::vector<Ref> inputs;
  TensorId output = kNoTensor;

  cmdq::Opcode opcode = cmdq::Opcode::kConvert;  // Of kVector and kWindow.
  int column_axes = 1;                           // Of kVector and kCopy.
  float alpha = 1, beta = 0, eps = 0;
  cmdq::Clamp clamp;
  cmdq::Window window;  // Over one whole image.
  int64_t out_h = 1, out_w = 1, groups = 1;
  Attention attention;
  cmdq::HostCall host;    // Without its ports' places.
  std::string statistic;  // The key of its node in a Calibration.

  // From QuantizationAnnotator, which also replaces the weights by their packed matrix.
  int weight_bits = 32, activation_bits = 32;
  TensorId scales = kNoTensor, zero_points = kNoTensor;  // [groups along K, N]
  int64_t group_size = 0;
  bool shares_weights = false;
  std::optional<double> weight_error, activation_error;
};

// An input or output of the model. Its tensor is dense in the model's order of axes.
struct IrPort {
  std::string name;
  DType dtype;
  Ints shape;
  TensorId tensor;
};

struct Ir {
  std::string name;
  std::vector<IrTensor> tensors;
  std::vector<Layer> layers;  // Producers come before their consumers.
  std::vector<IrPort> inputs, outputs;
  // Of a decoder: the tokens that a run adds, and the length of the cache.
  int64_t tokens = 0, cache_tokens = 0;

  TensorId add(IrTensor tensor);
  // Which input holds the layer's weights or embedding table, if any does.
  std::optional<int> weights_of(const Layer& layer) const;
  // By tensor: the layers that read it.
  std::vector<std::vector<int>> consumers() const;
  // The layer's terms in the roofline.
  cmdq::Layer demand_of(const Layer& layer) const;
  int64_t max_position() const { return std::max<int64_t>(0, cache_tokens - 1); }
};

}  // namespace sluice::npu
