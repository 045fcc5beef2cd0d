#pragma once

#include <fmt/format.h>

#include <cmath>
#include <concepts>
#include <functional>
#include <string_view>

#include "support/document.h"

namespace sluice::cmdq {

// Writes JSON as it goes, for queues and traces that are too long to build as a tree first.
class JsonWriter {
 public:
  explicit JsonWriter(std::function<void(std::string_view)> sink) : sink_(std::move(sink)) {}

  // `key` is one of our own and needs no escaping.
  JsonWriter& key(std::string_view key) {
    separate();
    buffer_.push_back('"');
    append(key);
    append("\":");
    needs_comma_ = false;
    return *this;
  }

  JsonWriter& field(std::string_view name, const auto& item) { return key(name).value(item); }

  template <class T>
  JsonWriter& value(const T& item) {
    if constexpr (std::same_as<T, bool>) {
      return raw(item ? "true" : "false");
    } else if constexpr (std::same_as<T, std::nullptr_t>) {
      return raw("null");
    } else if constexpr (std::integral<T>) {
      const fmt::format_int digits(item);
      return raw({digits.data(), digits.size()});
    } else if constexpr (std::floating_point<T>) {  // JSON has no number for inf or nan.
      return std::isfinite(item) ? raw(fmt::to_string(item)) : value(fmt::to_string(item));
    } else if constexpr (std::convertible_to<T, std::string_view>) {
      return text(item);
    } else if constexpr (requires { item.has_value(); }) {
      return item ? value(*item) : raw("null");
    } else {
      return array([&] {
        for (const auto& element : item) value(element);
      });
    }
  }

  JsonWriter& object(const auto& fill) { return nest('{', fill, '}'); }
  JsonWriter& array(const auto& fill) { return nest('[', fill, ']'); }

  // Starts the next item on a line of its own.
  JsonWriter& line() {
    separate();
    buffer_.push_back('\n');
    needs_comma_ = false;
    if (buffer_.size() >= kFlushBytes) flush();
    return *this;
  }

  // A value that is JSON already.
  JsonWriter& raw(std::string_view json) {
    separate();
    append(json);
    return *this;
  }

  // Ends the document. In JSON Lines another may follow.
  void finish() {
    buffer_.push_back('\n');
    needs_comma_ = false;
    flush();
  }

 private:
  static constexpr size_t kFlushBytes = 1 << 18;

  void append(std::string_view piece) { buffer_.append(piece); }

  void separate() {
    if (needs_comma_) buffer_.push_back(',');
    needs_comma_ = true;
  }

  void flush() {
    sink_(buffer_);
    buffer_.clear();
  }

  JsonWriter& text(std::string_view item) {
    for (const unsigned char letter : item)
      if (letter < ' ' || letter > '~' || letter == '"' || letter == '\\')
        return raw(json_quoted(item));
    raw("\"");
    append(item);
    buffer_.push_back('"');
    return *this;
  }

  JsonWriter& nest(char open, const auto& fill, char close) {
    raw({&open, 1});
    needs_comma_ = false;
    fill();
    buffer_.push_back(close);
    needs_comma_ = true;
    return *this;
  }

  std::function<void(std::string_view)> sink_;
  std::string buffer_;
  bool needs_comma_ = false;
};

// The text that `write(JsonWriter&)` makes.
std::string json_text(const auto& write) {
  std::string text;
  JsonWriter json([&](std::string_view piece) { text += piece; });
  write(json);
  json.finish();
  return text;
}

}  // namespace sluice::cmdq
