#pragma once

#include <fmt/format.h>

#include <functional>
#include <string>
#include <string_view>

namespace sluice::cmdq {

// Each file of a compiled folder carries a stamp made from its contents, and the manifest repeats
// it. Readers compare the two and compute none: so a file from another compilation shows, while one
// that is edited on purpose still runs.
class Stamp {
 public:
  Stamp& add(std::string_view piece) {
    const std::hash<std::string_view> hash;
    text_ = fmt::format("{:016x}", hash(fmt::format("{}{:x}", text_, hash(piece))));
    return *this;
  }

  const std::string& text() const { return text_; }

 private:
  std::string text_;
};

}  // namespace sluice::cmdq
