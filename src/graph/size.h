#pragma once

#include <compare>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace sluice::graph {

// An integer that may depend on symbols, which are never negative and are bound at each run.
// It is kept as a canonical polynomial, so `==` means "equal for all values of the symbols" and
// `!=` means only "not known to be equal". Overflow and division by zero are InputErrors.
class Size {
 public:
  struct Atom;
  struct Term;

  Size(int64_t value = 0) : offset_(value) {}
  static Size symbol(int index);

  bool is_constant() const { return !terms_; }
  std::optional<int64_t> constant() const;
  // The constant. An InputError if the size is symbolic.
  int64_t value() const;
  // The symbol's index, if the size is one symbol and nothing else.
  std::optional<int> as_symbol() const;
  bool known_nonnegative() const;

  // The size is offset() plus the sum of terms().
  int64_t offset() const { return offset_; }
  std::span<const Term> terms() const;

  int64_t evaluate(std::span<const int64_t> symbols) const;
  Size substitute(const std::function<Size(int symbol)>& replacement) const;
  // Such as "2*s0*s1 + floor_div(s2, 4) + 1".
  std::string str() const;
  size_t hash() const;

  friend Size operator+(const Size& a, const Size& b);
  friend Size operator*(const Size& a, const Size& b);
  friend Size operator-(const Size& a, const Size& b) { return a + b * -1; }
  friend Size operator-(const Size& a) { return a * -1; }
  friend bool operator==(const Size& a, const Size& b);

 private:
  friend struct SizeAlgebra;

  int64_t offset_;
  std::shared_ptr<const std::vector<Term>> terms_;  // Sorted, or null if there are none.
};

// What a polynomial can't express.
struct Size::Atom {
  enum class Kind { kSymbol, kFloorDiv, kMin, kMax };
  Kind kind;
  int symbol = 0;
  Size left, right;
};

struct Size::Term {
  int64_t coefficient;
  std::vector<Atom> factors;
};

// Division and remainder round toward minus infinity, as in Python.
Size floor_div(const Size& a, const Size& b);
Size ceil_div(const Size& a, const Size& b);
Size mod(const Size& a, const Size& b);
Size min(const Size& a, const Size& b);
Size max(const Size& a, const Size& b);
// An arbitrary total order, for sorted containers.
std::strong_ordering structural_order(const Size& a, const Size& b);
inline std::string format_as(const Size& size) { return size.str(); }

using Shape = std::vector<Size>;

Shape to_shape(std::span<const int64_t> dims);
// An InputError if a size is symbolic and `symbols` does not bind it.
std::vector<int64_t> evaluate(const Shape& shape, std::span<const int64_t> symbols = {});
Size product(std::span<const Size> sizes);
Shape contiguous_strides(const Shape& shape);
// Such as "[s0, 3]".
std::string to_string(const Shape& shape);

}  // namespace sluice::graph
