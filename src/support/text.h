#pragma once

#include <charconv>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

// Text that people type or save.
namespace sluice {

// Nothing unless all of `text` is one number that fits.
template <class Number>
std::optional<Number> parse_number(std::string_view text, auto... base) {
  Number value{};
  const auto [stop, error] = std::from_chars(text.begin(), text.end(), value, base...);
  return error == std::errc() && stop == text.end() ? std::optional(value) : std::nullopt;
}

// The pieces of `text` between any of the separators. None is empty.
std::vector<std::string_view> split_words(std::string_view text, std::string_view separators);

// Of ASCII letters only.
std::string lowercase(std::string_view text);

// `text` as UTF-8 without a byte order mark. It may point into `storage`.
std::string_view decode_text(std::string_view text, const std::string& origin,
                             std::string& storage);

// " (did you mean 'x'?)" if one of `known` is near `word`, else nothing.
std::string suggestion(std::string_view word, std::span<const std::string_view> known);

}  // namespace sluice
