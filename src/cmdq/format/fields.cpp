#include "cmdq/format/fields.h"

#include <fmt/format.h>

#include <bit>
#include <cmath>

namespace sluice::cmdq {

Type FieldReader::width(std::string_view key, Type) const {
  const Value given = object_[key];
  const int64_t bits = given.integer();
  if (bits < 2 || bits > 32 || !std::has_single_bit(uint64_t(bits)))
    given.refuse(fmt::format("{} is not one of 2, 4, 8, 16 and 32", bits));
  return integer_type(bits);
}

void FieldReader::read(const Value& given, int32_t& value) {
  value = given.integer(std::numeric_limits<int32_t>::min(), std::numeric_limits<int32_t>::max());
}

void FieldReader::read(const Value& given, int64_t& value) {
  value = given.integer(0, int64_t{1} << 56);
}

void FieldReader::read(const Value& given, float& value) {
  constexpr std::string_view kNames[] = {"inf", "-inf", "nan", "-nan"};
  constexpr float kValues[] = {INFINITY, -INFINITY, NAN, NAN};
  value = !given || given.is_number() ? float(given.number()) : kValues[given.choice(kNames)];
}

void FieldReader::read(const Value& given, Dims& value) {
  const std::vector<Value> items = given.items();
  if (!given || items.size() > Dims::kMaxRank)
    given.refuse(fmt::format("expected a list of up to {} numbers", Dims::kMaxRank));
  value = {};
  for (const Value& item : items)
    value.push_back(item.integer(0, std::numeric_limits<int32_t>::max()));
}

}  // namespace sluice::cmdq
