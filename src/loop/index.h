#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "graph/size.h"

namespace sluice::loop {

using graph::Shape;
using graph::Size;

struct ExprNode;
struct Atom;

// A set of variables, by their ids.
using VarSet = uint64_t;
// A kernel's reduction variables have ids from here on, and the others below.
inline constexpr int kFirstInnerVar = 32;
inline constexpr VarSet kInnerVars = ~VarSet{0} << kFirstInnerVar;
constexpr VarSet var_bit(int id) { return VarSet{1} << id; }

// An integer that addresses memory: an offset plus multiples of atoms. It is kept in a canonical
// form, so that a view of a view costs no more than one, and `==` can compare two accesses.
// Atoms belong to the current ExprPool.
class Index {
 public:
  struct Term {
    Size coefficient;
    const Atom* atom;
    bool operator==(const Term&) const = default;
  };

  Index(Size offset = 0) : offset_(std::move(offset)) {}
  Index(int64_t offset) : offset_(offset) {}
  explicit Index(const Atom* atom) : terms_{{1, atom}} {}
  // Runs over [0, extent).
  static Index variable(int id, Size extent);
  // The value of an int64 expression that is known to lie in [0, extent).
  static Index indirect(const ExprNode* value, Size extent);

  const Size& offset() const { return offset_; }
  std::span<const Term> terms() const { return terms_; }
  VarSet vars() const;
  // The coefficient of the variable itself, apart from any use of it inside other atoms.
  Size stride(int var) const;
  // Whether the variable appears only as itself, so that stride() tells all about it.
  bool is_linear_in(int var) const;

  // Inclusive bounds, where they can be proved.
  std::optional<Size> lowest() const;
  std::optional<Size> highest() const;
  bool known_multiple_of(const Size& factor) const;

  // Rebuilds the index with a replacement for each variable and indirect atom.
  Index map(const std::function<Index(const Atom&)>& replace) const;
  // Calls `visit` for each atom, those inside digits included.
  void for_each_atom(const std::function<void(const Atom&)>& visit) const;
  // With these symbols, how far the index moves when the variable goes from 0 to 1.
  int64_t step(int var, std::span<const int64_t> symbols) const;
  // With these symbols, a bound on the magnitude of the index and of each part of it.
  double magnitude(std::span<const int64_t> symbols) const;

  std::string str(const std::function<std::string(const ExprNode*)>& name_of) const;
  size_t hash() const;

  friend Index operator+(const Index& a, const Index& b);
  friend Index operator*(const Index& a, const Size& factor);
  friend Index operator-(const Index& a, const Index& b) { return a + b * Size(-1); }
  bool operator==(const Index&) const = default;

 private:
  friend struct IndexAlgebra;

  Size offset_;
  std::vector<Term> terms_;  // In the order of their atoms' serial numbers.
};

using Indices = std::vector<Index>;

struct Atom {
  enum class Kind : uint8_t { kVariable, kDigit, kIndirect };

  Kind kind;
  int var = -1;                     // kVariable.
  const ExprNode* value = nullptr;  // kIndirect.
  Index base;                       // kDigit: base / divisor % extent, with no % if it has none.
  Size divisor = 1;
  std::optional<Size> extent;  // The atom lies in [0, extent).

  // Set by the pool.
  VarSet vars = 0;
  int serial = 0;
};

// base / divisor % modulus. `base` is not negative wherever the result is used.
Index digit(const Index& base, const Size& divisor, const std::optional<Size>& modulus);

// An index that is not negative exactly where `index` is not, and has as few atoms as can be.
Index with_same_sign(const Index& index);

// The sum of indices[i] * strides[i].
Index dot(std::span<const Index> indices, std::span<const Size> strides);
// The row-major position of `indices` in `sizes`, and its inverse.
Index flatten(std::span<const Index> indices, const Shape& sizes);
Indices unflatten(const Index& position, const Shape& sizes);
// One variable for each size, with ids from `first` on.
Indices variables(const Shape& sizes, int first = 0);

// a / b, if that is a whole number for all values of the symbols and can be shown to be.
std::optional<Size> exact_quotient(const Size& a, const Size& b);
// Whether a <= b can be proved.
bool known_at_most(const Size& a, const Size& b);

}  // namespace sluice::loop
