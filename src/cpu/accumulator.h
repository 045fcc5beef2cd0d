#pragma once

#include <string>

#include "runtime/source_writer.h"

namespace sluice::cpu {

// How a reduction is held while it runs, so that it is both accurate and vectorised.
class Accumulator {
 public:
  Accumulator(loop::Expr fold, std::string name) : fold_(fold), name_(std::move(name)) {}

  loop::Expr fold() const { return fold_; }
  const std::string& name() const { return name_; }

  std::string_view type() const {
    const bool wide = size_of(fold_->dtype) == 8;
    if (is_arithmetic()) return is_floating(fold_->dtype) ? "f64" : wide ? "u64" : "u32";
    if (is_floating(fold_->dtype)) return wide ? "i64" : "i32";
    return fold_->dtype == DType::kBool ? "i32" : runtime::value_type(fold_->dtype);
  }

  std::string lift(const std::string& value) const {
    if (!uses_keys()) return fmt::format("{}({})", type(), value);
    const int64_t highest = size_of(fold_->dtype) == 8 ? INT64_MAX : INT32_MAX;
    return fmt::format("order_key<{}>({}, {})", type(), value,
                       fold_->op == loop::Op::kMaximum ? highest : -highest);
  }

  // `held` is as lift() gives it.
  std::string update(const std::string& place, const std::string& held) const {
    if (is_arithmetic()) return fmt::format("{} {}= {};", place, symbol(), held);
    return fmt::format("{0} = {1}({0}, {2});", place,
                       fold_->op == loop::Op::kMaximum ? "larger" : "smaller", held);
  }

  std::string result(const std::string& place) const {
    return fmt::format(fmt::runtime(uses_keys() ? "from_order_key<{}>({})" : "{}({})"),
                       runtime::value_type(fold_->dtype), place);
  }

  // As OpenMP's reduction clause has it.
  std::string_view symbol() const {
    if (is_arithmetic()) return fold_->op == loop::Op::kAdd ? "+" : "*";
    return fold_->op == loop::Op::kMaximum ? "max" : "min";
  }

 private:
  bool is_arithmetic() const { return fold_->op == loop::Op::kAdd || fold_->op == loop::Op::kMul; }
  bool uses_keys() const { return !is_arithmetic() && is_floating(fold_->dtype); }

  loop::Expr fold_;
  std::string name_;
};

}  // namespace sluice::cpu
