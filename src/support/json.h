#pragma once

#include <functional>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <string_view>

#include "support/files.h"

// Writing JSON. document.h reads it.
namespace sluice {

using Json = nlohmann::ordered_json;

// Bytes that aren't UTF-8 become U+FFFD. An indent of -1 gives one line.
std::string json_text(const Json& value, int indent = -1);

// With the digits of a float, not those of the double that equals it. JSON has no number for inf or
// nan, so they become text.
Json json_real(float value);

template <class T>
Json json_or_null(const std::optional<T>& value) {
  return value ? Json(*value) : Json();
}

// An object that is too long to build first. Its lists go to the sink an item to a line.
class JsonStream {
 public:
  using Add = std::function<void(const Json&)>;

  explicit JsonStream(Sink sink) : sink_(std::move(sink)) {}

  void members(const Json& object);
  void list(std::string_view key, const std::function<void(const Add&)>& fill);
  // Hands the sink all that is written so far.
  void flush();
  void finish();

 private:
  void begin_member(std::string_view key);

  Sink sink_;
  std::string pending_ = "{";
  const char* separator_ = "";
};

}  // namespace sluice
