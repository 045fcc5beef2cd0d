#include "support/json.h"

#include <fmt/format.h>

#include <cmath>
#include <utility>

#include "support/text.h"

namespace sluice {

std::string json_text(const Json& value, int indent) {
  return value.dump(indent, ' ', false, Json::error_handler_t::replace);
}

Json json_real(float value) {
  const std::string digits = fmt::to_string(value);
  return std::isfinite(value) ? Json(*parse_number<double>(digits)) : Json(digits);
}

void JsonStream::begin_member(std::string_view key) {
  pending_ += std::exchange(separator_, ",\n") + json_text(key) + ":";
}

void JsonStream::members(const Json& object) {
  for (const auto& [key, value] : object.items()) {
    begin_member(key);
    pending_ += json_text(value);
  }
}

void JsonStream::list(std::string_view key, const std::function<void(const Add&)>& fill) {
  constexpr size_t kPieceBytes = 1 << 18;
  begin_member(key);
  pending_ += "[";
  const char* separator = "\n";
  fill([&](const Json& item) {
    pending_.append(std::exchange(separator, ",\n")).append(json_text(item));
    if (pending_.size() >= kPieceBytes) flush();
  });
  pending_ += "]";
}

void JsonStream::flush() {
  sink_(pending_);
  pending_.clear();
}

void JsonStream::finish() {
  pending_ += "}\n";
  flush();
}

}  // namespace sluice
