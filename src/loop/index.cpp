#include "loop/index.h"

#include <algorithm>
#include <cmath>

#include "graph/hash.h"
#include "loop/expr.h"
#include "support/error.h"

namespace sluice::loop {
namespace {

using Kind = Atom::Kind;

Index intern(Atom atom) { return Index(ExprPool::current().intern(std::move(atom))); }

std::optional<Size> highest_of(const Atom& atom) {
  if (atom.extent) return *atom.extent - 1;
  const std::optional<Size> top = atom.base.highest();
  if (!top) return {};
  if (const auto count = exact_quotient(*top + 1, atom.divisor)) return *count - 1;
  return floor_div(*top, atom.divisor);
}

bool known_not_negative(const Index& index) {
  const std::optional<Size> lowest = index.lowest();
  return lowest && lowest->known_nonnegative();
}

bool known_below(const Index& index, const Size& limit) {
  const std::optional<Size> highest = index.highest();
  return highest && known_at_most(*highest + 1, limit);
}

const Atom* as_lone_digit(const Index& index) {
  if (index.terms().size() != 1 || index.offset() != 0) return nullptr;
  const auto& [coefficient, atom] = index.terms()[0];
  return coefficient == 1 && atom->kind == Kind::kDigit ? atom : nullptr;
}

int64_t value_at(const Index& index, int var_set_to_one, std::span<const int64_t> symbols) {
  int64_t sum = index.offset().evaluate(symbols);
  for (const auto& [coefficient, atom] : index.terms()) {
    int64_t value = atom->kind == Kind::kVariable && atom->var == var_set_to_one;
    if (atom->kind == Kind::kDigit) {
      value = value_at(atom->base, var_set_to_one, symbols) /
              std::max<int64_t>(atom->divisor.evaluate(symbols), 1);
      if (atom->extent) value %= std::max<int64_t>(atom->extent->evaluate(symbols), 1);
    }
    sum += coefficient.evaluate(symbols) * value;
  }
  return sum;
}

std::string parenthesized(const std::string& text) {
  return text.find_first_of(" *") == std::string::npos ? text : "(" + text + ")";
}

}  // namespace

struct IndexAlgebra {
  struct Parts {
    Index high, low;
  };

  // index = factor * high + low, with as much as possible in `high`.
  static Parts split(const Index& index, const Size& factor) {
    Parts parts;
    for (const Index::Term& term : index.terms_) {
      if (const auto quotient = exact_quotient(term.coefficient, factor)) {
        parts.high.terms_.push_back({*quotient, term.atom});
      } else {
        parts.low.terms_.push_back(term);
      }
    }
    // Taking the offset's share from the least value of `low` keeps it small and not negative.
    const Size least = index.offset_ + parts.low.lowest().value_or(0);
    if (const auto quotient = exact_quotient(least, factor)) {
      parts.high.offset_ = *quotient;
    } else if (factor.is_constant()) {
      const Size symbolic = exact_quotient(least - least.offset(), factor).value_or(0);
      parts.high.offset_ = symbolic + floor_div(least.offset(), factor);
    }
    parts.low.offset_ = index.offset_ - parts.high.offset_ * factor;
    return parts;
  }

  // The first split, by one of the index's own coefficients that `wanted` accepts, whose low part
  // can't carry into the high one.
  template <class Predicate>
  static std::optional<std::pair<Size, Parts>> clean_split(const Index& index, Predicate wanted) {
    for (const Index::Term& term : index.terms_) {
      const Size factor = (-term.coefficient).known_nonnegative() ? -term.coefficient  //
                                                                  : term.coefficient;
      if (factor == 1 || !factor.known_nonnegative() || !wanted(factor)) continue;
      Parts parts = split(index, factor);
      if (known_not_negative(parts.low) && known_below(parts.low, factor)) {
        return {{factor, std::move(parts)}};
      }
    }
    return {};
  }

  static auto divides(const Size& size) {
    return [&size](const Size& factor) { return exact_quotient(size, factor).has_value(); };
  }

  static Index quotient(const Index& base, const Size& divisor) {
    if (divisor == 1) return base;
    if (base.terms_.empty()) return floor_div(base.offset_, max(divisor, 1));
    if (const auto [high, low] = split(base, divisor); known_not_negative(low)) {
      if (known_below(low, divisor)) return high;
      if (!high.terms_.empty()) return high + quotient(low, divisor);
    }
    if (const auto clean = clean_split(base, divides(divisor))) {
      return quotient(clean->second.high, *exact_quotient(divisor, clean->first));
    }
    if (const Atom* inner = as_lone_digit(base)) {
      if (!inner->extent) return quotient(inner->base, inner->divisor * divisor);
      if (const auto extent = exact_quotient(*inner->extent, divisor)) {
        return digit(inner->base, inner->divisor * divisor, extent);
      }
    }
    return intern({.kind = Kind::kDigit, .base = base, .divisor = divisor});
  }

  static Index remainder(const Index& base, const Size& modulus) {
    if (modulus == 1) return 0;
    if (known_below(base, modulus)) return base;
    if (base.terms_.empty()) return mod(base.offset_, max(modulus, 1));
    if (const auto [high, low] = split(base, modulus); known_not_negative(low)) {
      if (known_below(low, modulus)) return low;
      if (!high.terms_.empty()) return remainder(low, modulus);
    }
    if (const auto clean = clean_split(base, divides(modulus))) {
      const auto& [factor, parts] = *clean;
      return remainder(parts.high, *exact_quotient(modulus, factor)) * factor + parts.low;
    }
    Atom atom{.kind = Kind::kDigit, .base = base, .extent = modulus};
    const Atom* inner = as_lone_digit(base);
    if (inner && (!inner->extent || exact_quotient(*inner->extent, modulus))) {
      atom.base = inner->base;
      atom.divisor = inner->divisor;
    }
    return intern(std::move(atom));
  }

  // Joins neighbouring digits of one number, which undoes an unflatten().
  static Index join_digits(Index sum) {
    for (const Index::Term& low : sum.terms_) {
      const Atom& a = *low.atom;
      if (a.kind != Kind::kDigit || !a.extent) continue;
      for (const Index::Term& high : sum.terms_) {
        const Atom& b = *high.atom;
        if (b.kind != Kind::kDigit || &a == &b || b.base != a.base) continue;
        if (b.divisor != a.divisor * *a.extent) continue;
        if (high.coefficient != low.coefficient * *a.extent) continue;
        const auto extent = b.extent ? std::optional(*a.extent * *b.extent) : std::nullopt;
        const Index joined = digit(a.base, a.divisor, extent) * low.coefficient;
        std::erase_if(sum.terms_, [&](auto& term) { return term.atom == &a || term.atom == &b; });
        return sum + joined;
      }
    }
    return sum;
  }

  static std::optional<Size> bound(const Index& index, int sign) {
    Size sum = index.offset_;
    for (const auto& [coefficient, atom] : index.terms_) {
      if ((coefficient * -sign).known_nonnegative()) continue;
      const std::optional<Size> top = highest_of(*atom);
      if (!top || !(coefficient * sign).known_nonnegative()) return {};
      sum = sum + coefficient * *top;
    }
    return sum;
  }
};

Index Index::variable(int id, Size extent) {
  if (extent == 0 || extent == 1) return 0;
  return intern({.kind = Kind::kVariable, .var = id, .extent = std::move(extent)});
}

Index Index::indirect(const ExprNode* value, Size extent) {
  return intern({.kind = Kind::kIndirect, .value = value, .extent = std::move(extent)});
}

VarSet Index::vars() const {
  VarSet vars = 0;
  for (const Term& term : terms_) vars |= term.atom->vars;
  return vars;
}

Size Index::stride(int var) const {
  const auto found = std::ranges::find(terms_, var, [](auto& term) { return term.atom->var; });
  return found == terms_.end() ? 0 : found->coefficient;
}

bool Index::is_linear_in(int var) const {
  return std::ranges::none_of(terms_, [&](const Term& term) {
    return term.atom->kind != Kind::kVariable && (term.atom->vars & var_bit(var));
  });
}

std::optional<Size> Index::lowest() const { return IndexAlgebra::bound(*this, -1); }
std::optional<Size> Index::highest() const { return IndexAlgebra::bound(*this, 1); }

bool Index::known_multiple_of(const Size& factor) const {
  return exact_quotient(offset_, factor) && std::ranges::all_of(terms_, [&](const Term& term) {
           return exact_quotient(term.coefficient, factor).has_value();
         });
}

Index Index::map(const std::function<Index(const Atom&)>& replace) const {
  Index sum = offset_;
  for (const auto& [coefficient, atom] : terms_) {
    const Index value = atom->kind == Kind::kDigit
                            ? digit(atom->base.map(replace), atom->divisor, atom->extent)
                            : replace(*atom);
    sum = sum + value * coefficient;
  }
  return sum;
}

void Index::for_each_atom(const std::function<void(const Atom&)>& visit) const {
  for (const Term& term : terms_) {
    term.atom->base.for_each_atom(visit);
    visit(*term.atom);
  }
}

int64_t Index::step(int var, std::span<const int64_t> symbols) const {
  return value_at(*this, var, symbols) - value_at(*this, -1, symbols);
}

double Index::magnitude(std::span<const int64_t> symbols) const {
  const auto value = [&](const Size& size) { return std::abs(1.0 * size.evaluate(symbols)); };
  double sum = value(offset_);
  double largest_part = 0;
  for (const auto& [coefficient, atom] : terms_) {
    const double base = atom->base.magnitude(symbols);
    const double divisor = std::max(value(atom->divisor), 1.0);
    sum += value(coefficient) * (atom->extent ? value(*atom->extent) : base / divisor + 1);
    largest_part = std::max({largest_part, base, divisor});
  }
  return std::max(sum, largest_part);
}

std::string Index::str(const std::function<std::string(const ExprNode*)>& name_of) const {
  std::string text;
  for (const auto& [coefficient, atom] : terms_) {
    std::string part;
    if (atom->kind == Kind::kVariable) {
      const bool inner = atom->var >= kFirstInnerVar;
      part = atom->var == kDepthVar
                 ? "k"
                 : fmt::format("{}{}", inner ? 'r' : 'i', atom->var % kFirstInnerVar);
    } else if (atom->kind == Kind::kIndirect) {
      part = name_of(atom->value);
    } else {
      part = parenthesized(atom->base.str(name_of));
      if (atom->divisor != 1) part += " / " + parenthesized(atom->divisor.str());
      if (atom->extent) part += " % " + parenthesized(atom->extent->str());
    }
    if (coefficient != 1) part = parenthesized(coefficient.str()) + "*" + parenthesized(part);
    text += (text.empty() ? "" : " + ") + part;
  }
  if (text.empty()) return offset_.str();
  return offset_ == 0 ? text : text + " + " + offset_.str();
}

size_t Index::hash() const {
  size_t hash = offset_.hash();
  for (const Term& term : terms_) {
    hash = graph::hash_of(hash, term.coefficient.hash(), term.atom->serial);
  }
  return hash;
}

Index operator+(const Index& a, const Index& b) {
  Index sum = a;
  sum.offset_ = a.offset_ + b.offset_;
  for (const Index::Term& term : b.terms_) {
    const auto place = std::ranges::lower_bound(sum.terms_, term.atom->serial, {},
                                                [](auto& other) { return other.atom->serial; });
    if (place == sum.terms_.end() || place->atom != term.atom) {
      sum.terms_.insert(place, term);
    } else {
      place->coefficient = place->coefficient + term.coefficient;
      if (place->coefficient == 0) sum.terms_.erase(place);
    }
  }
  return IndexAlgebra::join_digits(std::move(sum));
}

Index operator*(const Index& a, const Size& factor) {
  if (factor == 0) return 0;
  Index product = a;
  product.offset_ = a.offset_ * factor;
  for (Index::Term& term : product.terms_) term.coefficient = term.coefficient * factor;
  return product;
}

Index digit(const Index& base, const Size& divisor, const std::optional<Size>& modulus) {
  if (divisor == 0 || modulus == Size(0)) return 0;  // A tensor with no elements.
  const Index quotient = IndexAlgebra::quotient(base, divisor);
  return modulus ? IndexAlgebra::remainder(quotient, *modulus) : quotient;
}

Index with_same_sign(const Index& index) {
  const auto clean = IndexAlgebra::clean_split(index, std::mem_fn(&Size::is_constant));
  return clean ? with_same_sign(clean->second.high) : index;
}

Index dot(std::span<const Index> indices, std::span<const Size> strides) {
  Index sum;
  for (size_t axis = 0; axis < indices.size(); ++axis) sum = sum + indices[axis] * strides[axis];
  return sum;
}

Index flatten(std::span<const Index> indices, const Shape& sizes) {
  Index position;
  for (size_t axis = 0; axis < sizes.size(); ++axis) {
    position = position * sizes[axis] + indices[axis];
  }
  return position;
}

Indices unflatten(const Index& position, const Shape& sizes) {
  const auto is_one = [](const Size& size) { return size == 1; };
  const int outermost = std::ranges::find_if_not(sizes, is_one) - sizes.begin();
  Indices indices(sizes.size());
  Size stride = 1;
  for (int axis = std::ssize(sizes) - 1; axis >= outermost; --axis) {
    indices[axis] = digit(position, stride,
                          axis == outermost ? std::nullopt  //
                                            : std::optional(sizes[axis]));
    stride = stride * sizes[axis];
  }
  return indices;
}

Indices variables(const Shape& sizes, int first) {
  // The last id of each half is kept for a kernel's lanes.
  if (sizes.size() >= kFirstInnerVar) {
    fail<UnsupportedError>("a tensor has {} axes, and {} is the most", sizes.size(),
                           kFirstInnerVar - 1);
  }
  Indices indices;
  for (const Size& size : sizes) indices.push_back(Index::variable(first++, size));
  return indices;
}

std::optional<Size> exact_quotient(const Size& a, const Size& b) {
  if (b == 0) return {};
  if (a == b) return 1;
  if (b.is_constant()) {
    const auto divisible = [&](auto& term) { return term.coefficient % b.offset() == 0; };
    if (a.offset() % b.offset() != 0 || !std::ranges::all_of(a.terms(), divisible)) return {};
    return floor_div(a, b);
  }
  const Size quotient = floor_div(a, b);
  return quotient * b == a ? std::optional(quotient) : std::nullopt;
}

bool known_at_most(const Size& a, const Size& b) { return (b - a).known_nonnegative(); }

}  // namespace sluice::loop
