#pragma once

#include <cstring>
#include <exception>
#include <string>
#include <string_view>

namespace sluice::share {

// Why a kernel stays whole. The reason is a literal, which `sluice top` shows.
struct Refusal : std::exception {
  explicit Refusal(const char* reason) : reason(reason) {}
  const char* what() const noexcept override { return reason; }

  const char* reason;
};

// Binary images come from programs, so every access to one is checked.
inline std::string_view part_of(std::string_view bytes, uint64_t offset, uint64_t size) {
  if (offset > bytes.size() || size > bytes.size() - offset)
    throw Refusal("its image is malformed");
  return bytes.substr(offset, size);
}

template <class T>
T read_at(std::string_view bytes, uint64_t offset) {
  T value;
  part_of(bytes, offset, sizeof value).copy(reinterpret_cast<char*>(&value), sizeof value);
  return value;
}

template <class T>
void write_at(std::string& bytes, uint64_t offset, const T& value) {
  std::memcpy(const_cast<char*>(part_of(bytes, offset, sizeof value).data()), &value, sizeof value);
}

template <class T>
std::string_view bytes_of(const T& value) {
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

}  // namespace sluice::share
