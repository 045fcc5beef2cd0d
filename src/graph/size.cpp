#include "graph/size.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <iterator>
#include <numeric>

#include "graph/hash.h"
#include "support/error.h"

namespace sluice::graph {
namespace {

using Atom = Size::Atom;
using Term = Size::Term;

// Far above what shapes need. Without a limit, a few squarings of a sum would take all memory.
constexpr int kMostAtoms = 2000;
// No symbolic size reaches this, so that "to the end" spelled as INT64_MAX clamps away.
constexpr int64_t kUnreachable = int64_t{1} << 62;

int64_t checked_sum(int64_t a, int64_t b) {
  int64_t sum = 0;
  if (__builtin_add_overflow(a, b, &sum)) fail("the size {} + {} overflows", a, b);
  return sum;
}

int64_t checked_product(int64_t a, int64_t b) {
  int64_t result = 0;
  if (__builtin_mul_overflow(a, b, &result)) fail("the size {} * {} overflows", a, b);
  return result;
}

int64_t floor_quotient(int64_t a, int64_t b) {
  if (b == 0) fail("the size {} is divided by zero", a);
  if (b == -1) return checked_product(a, -1);
  return a / b - (a % b != 0 && (a < 0) != (b < 0));
}

std::strong_ordering atom_order(const Atom& a, const Atom& b) {
  if (const auto order = std::tie(a.kind, a.symbol) <=> std::tie(b.kind, b.symbol); order != 0) {
    return order;
  }
  const auto order = structural_order(a.left, b.left);
  return order != 0 ? order : structural_order(a.right, b.right);
}

bool atom_less(const Atom& a, const Atom& b) { return atom_order(a, b) < 0; }

// Higher degrees first. Multiplication keeps this order, which long division relies on.
std::strong_ordering monomial_order(const Term& a, const Term& b) {
  if (a.factors.size() != b.factors.size()) return b.factors.size() <=> a.factors.size();
  return std::lexicographical_compare_three_way(a.factors.begin(), a.factors.end(),
                                                b.factors.begin(), b.factors.end(), atom_order);
}

// The offset too, as a term with no factors.
std::vector<Term> all_terms(const Size& size) {
  std::vector<Term> terms(size.terms().begin(), size.terms().end());
  if (size.offset() != 0) terms.push_back({size.offset(), {}});
  return terms;
}

int count_atoms(const Size& size) {
  int count = 0;
  for (const Term& term : size.terms()) {
    for (const Atom& atom : term.factors) {
      count += 1 + count_atoms(atom.left) + count_atoms(atom.right);
    }
  }
  return count;
}

const Atom* sole_atom(const Size& size) {
  const auto terms = size.terms();
  const bool sole = terms.size() == 1 && terms[0].coefficient == 1 && terms[0].factors.size() == 1;
  return sole ? terms[0].factors.data() : nullptr;
}

}  // namespace

struct SizeAlgebra {
  static Size sum_of(std::vector<Term> terms) {
    std::ranges::sort(terms, [](auto& a, auto& b) { return monomial_order(a, b) < 0; });
    Size size;
    std::vector<Term> merged;
    for (Term& term : terms) {
      if (term.factors.empty()) {
        size.offset_ = checked_sum(size.offset_, term.coefficient);
      } else if (!merged.empty() && monomial_order(merged.back(), term) == 0) {
        merged.back().coefficient = checked_sum(merged.back().coefficient, term.coefficient);
      } else {
        merged.push_back(std::move(term));
      }
    }
    std::erase_if(merged, [](const Term& term) { return term.coefficient == 0; });
    if (!merged.empty()) size.terms_ = std::make_shared<const std::vector<Term>>(std::move(merged));
    if (count_atoms(size) > kMostAtoms) {
      fail<UnsupportedError>("a symbolic size has more than {} parts", kMostAtoms);
    }
    return size;
  }

  static Size of(Atom atom) { return sum_of({{1, {std::move(atom)}}}); }

  // Long division, if it leaves nothing.
  static std::optional<Size> exact_quotient(Size dividend, const Size& divisor) {
    const Term lead = all_terms(divisor).front();
    Size quotient;
    while (dividend != 0) {
      const Term top = all_terms(dividend).front();
      if (top.coefficient % lead.coefficient != 0 ||
          !std::ranges::includes(top.factors, lead.factors, atom_less)) {
        return std::nullopt;
      }
      Term ratio{top.coefficient / lead.coefficient, {}};
      std::ranges::set_difference(top.factors, lead.factors, std::back_inserter(ratio.factors),
                                  atom_less);
      const Size step = sum_of({ratio});
      quotient = quotient + step;
      dividend = dividend - step * divisor;
    }
    return quotient;
  }

  // For a positive divisor. Whole multiples move out of the division.
  static Size divide_by_constant(const Size& dividend, int64_t divisor) {
    const int64_t carried = floor_quotient(dividend.offset(), divisor);
    const int64_t left_over = checked_sum(dividend.offset(), checked_product(carried, -divisor));
    std::vector<Term> whole = {{carried, {}}};
    std::vector<Term> rest;
    int64_t common = divisor;
    for (const Term& term : dividend.terms()) {
      common = std::gcd(common, term.coefficient);
      if (term.coefficient % divisor == 0) {
        whole.push_back({term.coefficient / divisor, term.factors});
      } else {
        rest.push_back(term);
      }
    }
    if (rest.empty()) return sum_of(whole);
    for (Term& term : rest) term.coefficient /= common;
    const Size remainder = sum_of(rest) + left_over / common;
    divisor /= common;

    const Atom* inner = sole_atom(remainder);
    if (inner && inner->kind == Atom::Kind::kFloorDiv && inner->right.is_constant()) {
      return sum_of(whole) +
             floor_div(inner->left + inner->right * remainder.offset(), inner->right * divisor);
    }
    return sum_of(whole) + of({Atom::Kind::kFloorDiv, 0, remainder, divisor});
  }

  static Size extreme(Atom::Kind kind, const Size& a, const Size& b) {
    if (const auto a_first = known_at_most(a, b))
      return *a_first == (kind == Atom::Kind::kMin) ? a : b;
    return structural_order(a, b) < 0 ? of({kind, 0, a, b}) : of({kind, 0, b, a});
  }

  // True if a <= b always, false if b <= a always.
  static std::optional<bool> known_at_most(const Size& a, const Size& b) {
    if (a.is_constant() && b.is_constant()) return a.offset() <= b.offset();
    if (b.offset() >= kUnreachable || a.offset() <= -kUnreachable) return true;
    if (a.offset() >= kUnreachable || b.offset() <= -kUnreachable) return false;
    if ((b - a).known_nonnegative()) return true;
    if ((a - b).known_nonnegative()) return false;
    return std::nullopt;
  }
};

Size Size::symbol(int index) { return SizeAlgebra::of({Atom::Kind::kSymbol, index}); }

std::optional<int64_t> Size::constant() const {
  return is_constant() ? std::optional(offset_) : std::nullopt;
}

int64_t Size::value() const {
  if (!is_constant()) fail("the size {} must be known at compile time", *this);
  return offset_;
}

std::optional<int> Size::as_symbol() const {
  const Atom* atom = sole_atom(*this);
  if (!atom || offset_ != 0 || atom->kind != Atom::Kind::kSymbol) return std::nullopt;
  return atom->symbol;
}

bool Size::known_nonnegative() const {
  const auto nonnegative = [](const Atom& atom) {
    const bool left = atom.left.known_nonnegative();
    const bool right = atom.right.known_nonnegative();
    return atom.kind == Atom::Kind::kMax ? left || right : left && right;
  };
  return offset_ >= 0 && std::ranges::all_of(terms(), [&](const Term& term) {
           return term.coefficient > 0 && std::ranges::all_of(term.factors, nonnegative);
         });
}

std::span<const Term> Size::terms() const { return terms_ ? *terms_ : std::span<const Term>(); }

int64_t Size::evaluate(std::span<const int64_t> symbols) const {
  const auto value_of = [&](const Atom& atom) {
    const int64_t left = atom.left.evaluate(symbols);
    const int64_t right = atom.right.evaluate(symbols);
    switch (atom.kind) {
      case Atom::Kind::kFloorDiv: return floor_quotient(left, right);
      case Atom::Kind::kMin: return std::min(left, right);
      case Atom::Kind::kMax: return std::max(left, right);
      case Atom::Kind::kSymbol: break;
    }
    if (atom.symbol >= std::ssize(symbols)) fail("the size s{} has no value", atom.symbol);
    return symbols[atom.symbol];
  };
  int64_t sum = offset_;
  for (const Term& term : terms()) {
    int64_t value = term.coefficient;
    for (const Atom& atom : term.factors) value = checked_product(value, value_of(atom));
    sum = checked_sum(sum, value);
  }
  return sum;
}

Size Size::substitute(const std::function<Size(int)>& replacement) const {
  const auto value_of = [&](const Atom& atom) {
    const Size left = atom.left.substitute(replacement);
    const Size right = atom.right.substitute(replacement);
    switch (atom.kind) {
      case Atom::Kind::kFloorDiv: return floor_div(left, right);
      case Atom::Kind::kMin: return min(left, right);
      case Atom::Kind::kMax: return max(left, right);
      case Atom::Kind::kSymbol: break;
    }
    return replacement(atom.symbol);
  };
  Size sum = offset_;
  for (const Term& term : terms()) {
    Size value = term.coefficient;
    for (const Atom& atom : term.factors) value = value * value_of(atom);
    sum = sum + value;
  }
  return sum;
}

std::string Size::str() const {
  if (is_constant()) return std::to_string(offset_);
  constexpr const char* kFunctions[] = {"", "floor_div", "min", "max"};
  std::string text;
  for (const auto& [coefficient, factors] : all_terms(*this)) {
    std::vector<std::string> parts;
    if (std::abs(coefficient) != 1 || factors.empty()) {
      parts.push_back(std::to_string(std::abs(coefficient)));
    }
    for (const Atom& atom : factors) {
      parts.push_back(atom.kind == Atom::Kind::kSymbol
                          ? fmt::format("s{}", atom.symbol)
                          : fmt::format("{}({}, {})", kFunctions[static_cast<int>(atom.kind)],
                                        atom.left, atom.right));
    }
    if (!text.empty()) text += coefficient < 0 ? " - " : " + ";
    if (text.empty() && coefficient < 0) text += '-';
    text += fmt::format("{}", fmt::join(parts, "*"));
  }
  return text;
}

size_t Size::hash() const {
  size_t hash = offset_;
  for (const Term& term : terms()) {
    hash = hash_of(hash, term.coefficient);
    for (const Atom& atom : term.factors) hash = hash_of(hash, atom.symbol, atom.left.hash());
  }
  return hash;
}

Size operator+(const Size& a, const Size& b) {
  if (b.is_constant()) {
    Size sum = a;
    sum.offset_ = checked_sum(a.offset_, b.offset_);
    return sum;
  }
  if (a.is_constant()) return b + a;
  std::vector<Term> terms = all_terms(a);
  std::ranges::move(all_terms(b), std::back_inserter(terms));
  return SizeAlgebra::sum_of(std::move(terms));
}

Size operator*(const Size& a, const Size& b) {
  if (a.is_constant() && b.is_constant()) return checked_product(a.offset_, b.offset_);
  if (a == 1 || b == 1) return a == 1 ? b : a;
  std::vector<Term> terms;
  const std::vector<Term> right_terms = all_terms(b);
  for (const Term& left : all_terms(a)) {
    for (const Term& right : right_terms) {
      Term& term = terms.emplace_back(checked_product(left.coefficient, right.coefficient));
      std::ranges::merge(left.factors, right.factors, std::back_inserter(term.factors), atom_less);
    }
  }
  return SizeAlgebra::sum_of(std::move(terms));
}

bool operator==(const Size& a, const Size& b) {
  return a.offset_ == b.offset_ && (a.terms_ == b.terms_ || structural_order(a, b) == 0);
}

std::strong_ordering structural_order(const Size& a, const Size& b) {
  if (a.offset() != b.offset()) return a.offset() <=> b.offset();
  return std::lexicographical_compare_three_way(
      a.terms().begin(), a.terms().end(), b.terms().begin(), b.terms().end(),
      [](const Term& x, const Term& y) {
        const auto order = monomial_order(x, y);
        return order != 0 ? order : x.coefficient <=> y.coefficient;
      });
}

Size floor_div(const Size& a, const Size& b) {
  if (b == 0 || (a.is_constant() && b.is_constant())) return floor_quotient(a.offset(), b.offset());
  if (b.is_constant()) {
    return b.offset() < 0 ? floor_div(-a, -b) : SizeAlgebra::divide_by_constant(a, b.offset());
  }
  if (auto quotient = SizeAlgebra::exact_quotient(a, b)) return *quotient;
  return SizeAlgebra::of({Atom::Kind::kFloorDiv, 0, a, b});
}

Size ceil_div(const Size& a, const Size& b) {
  return b.known_nonnegative() ? floor_div(a + (b - 1), b) : -floor_div(-a, b);
}

Size mod(const Size& a, const Size& b) { return a - floor_div(a, b) * b; }
Size min(const Size& a, const Size& b) { return SizeAlgebra::extreme(Atom::Kind::kMin, a, b); }
Size max(const Size& a, const Size& b) { return SizeAlgebra::extreme(Atom::Kind::kMax, a, b); }

Shape to_shape(std::span<const int64_t> dims) { return {dims.begin(), dims.end()}; }

std::vector<int64_t> evaluate(const Shape& shape, std::span<const int64_t> symbols) {
  std::vector<int64_t> dims;
  dims.reserve(shape.size());
  for (const Size& size : shape) dims.push_back(size.evaluate(symbols));
  return dims;
}

Size product(std::span<const Size> sizes) {
  return std::accumulate(sizes.begin(), sizes.end(), Size(1), std::multiplies<>());
}

Shape contiguous_strides(const Shape& shape) {
  Shape strides(shape.size(), 1);
  for (size_t axis = shape.size(); axis-- > 1;) strides[axis - 1] = strides[axis] * shape[axis];
  return strides;
}

std::string to_string(const Shape& shape) { return fmt::format("[{}]", fmt::join(shape, ", ")); }

}  // namespace sluice::graph
