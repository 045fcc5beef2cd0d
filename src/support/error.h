#pragma once

#include <fmt/format.h>

#include <cerrno>
#include <string_view>
#include <system_error>

#include "sluice/error.h"

#if FMT_VERSION < 100000
// As from fmt 10 on: a type prints as the text that its format_as gives.
template <class T>
  requires std::is_convertible_v<decltype(format_as(std::declval<const T&>())), std::string_view>
struct fmt::formatter<T> : fmt::formatter<std::string_view> {
  auto format(const T& value, format_context& context) const {
    return formatter<std::string_view>::format(format_as(value), context);
  }
};
#endif

namespace sluice {

template <class Exception = InputError, class... Args>
[[noreturn]] void fail(fmt::format_string<Args...> message, Args&&... args) {
  throw Exception(fmt::format(message, std::forward<Args>(args)...));
}

// Throws "ACTION: what errno says".
template <class Exception = Error>
[[noreturn]] void fail_with_errno(std::string_view action) {
  const std::error_code cause(errno, std::generic_category());
  fail<Exception>("{}: {}", action, cause.message());
}

[[noreturn]] void fail_assertion(const char* condition, const char* file, int line);

}  // namespace sluice

// For what only a bug in Sluice can make false. Checked in every build.
#define SLUICE_ASSERT(condition) \
  ((condition) ? void() : ::sluice::fail_assertion(#condition, __FILE_NAME__, __LINE__))
