#pragma once

#include <array>
#include <cstdint>
#include <string_view>

namespace sluice::graph {

// One hash of several integers, enumerators or addresses, for tables in memory.
inline size_t hash_of(auto... values) {
  const std::array words = {uint64_t(values)...};
  return std::hash<std::string_view>()({reinterpret_cast<const char*>(&words), sizeof words});
}

}  // namespace sluice::graph
