#pragma once

#include <functional>
#include <memory>
#include <span>
#include <unordered_map>
#include <vector>

#include "graph/attributes.h"
#include "graph/op.h"
#include "loop/index.h"

// The scalar expressions of loop bodies. They are hash-consed: two that are equal are one pointer,
// so a value that is reused costs one node however often it is inlined.
namespace sluice::loop {

using graph::Op;
using graph::Scalar;

struct Buffer;
using Expr = const ExprNode*;

struct ExprNode {
  enum class Kind : uint8_t {
    kConstant,     // `constant`, which is not symbolic.
    kIndex,        // `index`, as an int64.
    kNotNegative,  // Whether `index` is.
    kLoad,         // buffer[index].
    kChecked,      // The operand as a position below `index`. Negative ones count from the end.
    kApply,        // An element-wise primitive. The result is rounded or wrapped to `dtype`.
    kReduce,       // The operand, folded with `op` over the kernel's inner loops.
    kScan,         // The same, up to and including the current iteration.
    // The rest are only in the kernels of contraction.h and attention.h.
    kDot,     // The operands' products, summed in float32 as kDepthVar runs up to `index`.
    kAttend,  // `op`, a sum of attention, as kFirstInnerVar runs up to `index`.
    kGiven,   // The index-th of some float32 sums that the code generator has at hand.
  };

  Kind kind;
  DType dtype;
  Op op = Op::kFull;
  std::vector<Expr> operands;
  Index index;
  const Buffer* buffer = nullptr;
  Scalar constant;
  // kLoad and kChecked. Where it is false they give zero, touch no memory and report no error.
  Expr guard = nullptr;

  // Set by the pool.
  std::vector<Expr> inputs;  // The operands, the guard and the indirect values in the index.
  VarSet vars = 0;
  int phase = 0;  // How many reductions, one after another, must finish before it is known.
};

// The id of a variable that every reduction's result counts as depending on.
inline constexpr int kOuterLaneVar = kFirstInnerVar - 1;

// The id of the variable along which a kDot sums.
inline constexpr int kDepthVar = 62;

// Owns atoms and expressions.
class ExprPool {
 public:
  // Makes a pool the current one on this thread.
  class Scope {
   public:
    explicit Scope(ExprPool& pool);
    Scope(const Scope&) = delete;
    ~Scope();

   private:
    ExprPool* previous_;
  };

  ExprPool();
  ~ExprPool();
  static ExprPool& current();

  const Atom* intern(Atom atom);
  Expr intern(ExprNode node);

 private:
  struct Tables;
  std::unique_ptr<Tables> tables_;
};

namespace ops {

Expr constant(const Scalar& value, DType dtype);
Expr index_value(const Index& index);
// Whether 0 <= index < extent.
Expr in_range(const Index& index, const Size& extent);
Expr load(const Buffer& buffer, const Index& index, Expr guard = nullptr);
// Any element-wise primitive but Cast and Bitcast. An InputError if the operands don't suit it.
Expr apply(Op op, std::vector<Expr> operands);
Expr cast(Expr value, DType dtype);
Expr bitcast(Expr value, DType dtype);
Expr where(Expr condition, Expr then, Expr otherwise);
// `value`, which accesses no memory and means nothing where the condition is false.
Expr guarded(Expr condition, Expr value);
// `value` where the condition holds, and with no access to memory where it doesn't.
Expr masked(Expr condition, Expr value, Expr otherwise);
// An integer as a position on an axis. One out of range is an error when the kernel runs.
Index indirect(Expr value, const Size& extent);
Expr fold(ExprNode::Kind kind, Op op, Expr value);
Expr dot(Expr left, Expr right, const Size& depth);
// The operands are those of the graph op.
Expr attend(Op op, std::vector<Expr> operands, const Size& columns, DType dtype);
Expr given(const Index& number);
// What folding no values with Add, Mul, Maximum or Minimum gives.
Expr identity(Op op, DType dtype);

}  // namespace ops

// Every expression under the roots, once each and after its inputs.
std::vector<Expr> post_order(std::span<const Expr> roots);
inline std::vector<Expr> post_order(Expr root) { return post_order({&root, 1}); }

// Rebuilds expressions from the leaves up, each node once.
class Rewriter {
 public:
  // Gives what stands for a node whose inputs are already rewritten.
  using Rule = std::function<Expr(Expr)>;

  // Variable i gives way to replacements[i], where that is set.
  explicit Rewriter(std::unordered_map<int, Index> replacements, Rule rule = nullptr)
      : replacements_(std::move(replacements)), rule_(std::move(rule)) {}
  explicit Rewriter(const Indices& replacements, Rule rule = nullptr);

  Expr operator()(Expr expr);
  Index operator()(const Index& index);

 private:
  std::unordered_map<int, Index> replacements_;
  Rule rule_;
  std::unordered_map<Expr, Expr> done_;
};

}  // namespace sluice::loop
