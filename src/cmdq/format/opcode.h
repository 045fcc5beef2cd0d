#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

namespace sluice::cmdq {

enum class Engine : uint8_t { kControl, kDma, kTensor, kVector, kMove, kHost };

// What a command's operands look like. entry.h says what each form computes.
enum class Form : uint8_t {
  kControl,
  kTransfer,
  kCache,
  kProduct,
  kMove,
  kHost,
  kUnary,
  kBinary,
  kTernary,
  kNorm,
  kSoftmax,
  kRotary,
  kReduce,
  kWindow,
};

// The latency of the special function unit that a vector command waits for.
enum class Sfu : uint8_t { kNone, kExp, kRsqrt, kGelu };

// X(enumerator, name, form, passes over the data, reductions, special function).
// The last three price vector commands.
#define SLUICE_CMDQ_OPCODES(X)                                                       \
  X(kNop, "NOP", kControl, 0, 0, kNone)                                              \
  X(kBarrier, "BARRIER", kControl, 0, 0, kNone)                                      \
  X(kEnd, "END", kControl, 0, 0, kNone)                                              \
  X(kLoad, "DMA_LOAD_TILE", kTransfer, 0, 0, kNone)                                  \
  X(kPrefetch, "DMA_PREFETCH_TILE", kTransfer, 0, 0, kNone)                          \
  X(kGather, "DMA_GATHER_TILE", kTransfer, 0, 0, kNone)                              \
  X(kStore, "DMA_STORE_TILE", kTransfer, 0, 0, kNone)                                \
  X(kKvLoad, "KV_LOAD_TILE", kCache, 0, 0, kNone)                                    \
  X(kKvStore, "KV_STORE_TILE", kCache, 0, 0, kNone)                                  \
  X(kGemm, "TE_GEMM_TILE", kProduct, 0, 0, kNone)                                    \
  X(kQkt, "TE_QKT_TILE", kProduct, 0, 0, kNone)                                      \
  X(kAv, "TE_AV_TILE", kProduct, 0, 0, kNone)                                        \
  X(kCopy, "SPM_COPY_TILE", kMove, 0, 0, kNone)                                      \
  X(kFill, "SPM_FILL_TILE", kMove, 0, 0, kNone)                                      \
  X(kIm2col, "SPM_IM2COL_TILE", kMove, 0, 0, kNone)                                  \
  X(kHostCall, "HOST_CALL", kHost, 0, 0, kNone)                                      \
  X(kConvert, "VE_CONVERT_TILE", kUnary, 1, 0, kNone) /* alpha * x + beta */         \
  X(kRelu, "VE_RELU_TILE", kUnary, 1, 0, kNone)                                      \
  X(kLeakyRelu, "VE_LEAKY_RELU_TILE", kUnary, 1, 0, kNone) /* alpha * x below 0 */   \
  X(kAbs, "VE_ABS_TILE", kUnary, 1, 0, kNone)                                        \
  X(kFloor, "VE_FLOOR_TILE", kUnary, 1, 0, kNone)                                    \
  X(kCeil, "VE_CEIL_TILE", kUnary, 1, 0, kNone)                                      \
  X(kTrunc, "VE_TRUNC_TILE", kUnary, 1, 0, kNone)                                    \
  X(kRound, "VE_ROUND_TILE", kUnary, 1, 0, kNone) /* half to even */                 \
  X(kGelu, "VE_GELU_TILE", kUnary, 1, 0, kGelu)                                      \
  X(kGeluTanh, "VE_GELU_TANH_TILE", kUnary, 1, 0, kGelu)                             \
  X(kErf, "VE_ERF_TILE", kUnary, 1, 0, kGelu)                                        \
  X(kSilu, "VE_SILU_TILE", kUnary, 1, 0, kExp)                                       \
  X(kHardSwish, "VE_HARDSWISH_TILE", kUnary, 2, 0, kNone)                            \
  X(kSigmoid, "VE_SIGMOID_TILE", kUnary, 1, 0, kExp)                                 \
  X(kTanh, "VE_TANH_TILE", kUnary, 1, 0, kExp)                                       \
  X(kExp, "VE_EXP_TILE", kUnary, 1, 0, kExp)                                         \
  X(kLog, "VE_LOG_TILE", kUnary, 1, 0, kExp)                                         \
  X(kSin, "VE_SIN_TILE", kUnary, 1, 0, kExp)                                         \
  X(kCos, "VE_COS_TILE", kUnary, 1, 0, kExp)                                         \
  X(kSqrt, "VE_SQRT_TILE", kUnary, 1, 0, kRsqrt)                                     \
  X(kRsqrt, "VE_RSQRT_TILE", kUnary, 1, 0, kRsqrt)                                   \
  X(kReciprocal, "VE_RECIPROCAL_TILE", kUnary, 1, 0, kRsqrt)                         \
  X(kAdd, "VE_ADD_TILE", kBinary, 1, 0, kNone)                                       \
  X(kSub, "VE_SUB_TILE", kBinary, 1, 0, kNone)                                       \
  X(kMul, "VE_MUL_TILE", kBinary, 1, 0, kNone)                                       \
  X(kDiv, "VE_DIV_TILE", kBinary, 1, 0, kRsqrt)                                      \
  X(kRem, "VE_REM_TILE", kBinary, 3, 0, kRsqrt) /* C's fmod */                       \
  X(kPow, "VE_POW_TILE", kBinary, 1, 0, kExp)                                        \
  X(kMax, "VE_MAX_TILE", kBinary, 1, 0, kNone)                                       \
  X(kMin, "VE_MIN_TILE", kBinary, 1, 0, kNone)                                       \
  X(kEqual, "VE_EQUAL_TILE", kBinary, 1, 0, kNone) /* comparisons give 0 or 1 */     \
  X(kNotEqual, "VE_NOT_EQUAL_TILE", kBinary, 1, 0, kNone)                            \
  X(kLess, "VE_LESS_TILE", kBinary, 1, 0, kNone)                                     \
  X(kLessEqual, "VE_LESS_EQUAL_TILE", kBinary, 1, 0, kNone)                          \
  X(kGreater, "VE_GREATER_TILE", kBinary, 1, 0, kNone)                               \
  X(kGreaterEqual, "VE_GREATER_EQUAL_TILE", kBinary, 1, 0, kNone)                    \
  X(kMulAdd, "VE_MULADD_TILE", kTernary, 1, 0, kNone) /* in * in2 + in3 */           \
  X(kSelect, "VE_SELECT_TILE", kTernary, 1, 0, kNone) /* in != 0 ? in2 : in3 */      \
  X(kLayerNorm, "VE_LAYERNORM_TILE", kNorm, 1, 1, kRsqrt)                            \
  X(kRmsNorm, "VE_RMSNORM_TILE", kNorm, 1, 1, kRsqrt)                                \
  X(kSoftmax, "VE_SOFTMAX_TILE", kSoftmax, 2, 2, kExp)                               \
  X(kRotary, "VE_ROTARY_TILE", kRotary, 2, 0, kNone)                                 \
  X(kReduceSum, "VE_REDUCE_SUM_TILE", kReduce, 1, 1, kNone)                          \
  X(kReduceMax, "VE_REDUCE_MAX_TILE", kReduce, 1, 1, kNone)                          \
  X(kReduceMin, "VE_REDUCE_MIN_TILE", kReduce, 1, 1, kNone)                          \
  X(kReduceAbsMax, "VE_REDUCE_ABSMAX_TILE", kReduce, 1, 1, kNone)                    \
  X(kArgMax, "VE_ARGMAX_TILE", kReduce, 1, 1, kNone)                                 \
  X(kArgMin, "VE_ARGMIN_TILE", kReduce, 1, 1, kNone)                                 \
  X(kDepthwise, "VE_DEPTHWISE_TILE", kWindow, 1, 0, kNone) /* a pass for each tap */ \
  X(kMaxPool, "VE_MAXPOOL_TILE", kWindow, 1, 0, kNone)                               \
  X(kAveragePool, "VE_AVGPOOL_TILE", kWindow, 1, 0, kNone)

enum class Opcode : uint8_t {
#define SLUICE_ENUMERATOR(enumerator, ...) enumerator,
  SLUICE_CMDQ_OPCODES(SLUICE_ENUMERATOR)
#undef SLUICE_ENUMERATOR
};

struct OpcodeInfo {
  std::string_view name;
  Form form;
  int passes;
  int reductions;
  Sfu sfu;
};

const OpcodeInfo& info(Opcode opcode);
Engine engine_of(Opcode opcode);
std::optional<Opcode> find_opcode(std::string_view name);
std::string_view name_of(Engine engine);  // "DMA", "TE", "VE", "MOVE", "HOST" or "CONTROL".

}  // namespace sluice::cmdq
