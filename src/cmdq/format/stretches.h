#pragma once

#include <cstdint>
#include <limits>
#include <map>

namespace sluice::cmdq {

// A value for every byte of a memory, held once for each stretch of bytes that share it. An
// iterator gives a stretch's first byte and its value; the stretch ends where the next starts.
template <class T>
class Stretches {
 public:
  using Iterator = typename std::map<int64_t, T>::iterator;

  // Makes a stretch start at `offset`.
  Iterator cut(int64_t offset) {
    const auto next = map_.upper_bound(offset);
    const auto holder = std::prev(next);
    return holder->first == offset ? holder : map_.emplace_hint(next, offset, holder->second);
  }

  // Joins the stretches from `first` up to `last` into one.
  void replace(Iterator first, Iterator last, const T& value) {
    first->second = value;
    map_.erase(std::next(first), last);
  }

 private:
  std::map<int64_t, T> map_{{std::numeric_limits<int64_t>::min(), T{}}};
};

}  // namespace sluice::cmdq
