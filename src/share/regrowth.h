#pragma once

#include <cstddef>
#include <span>

#include "support/files.h"

namespace sluice::share {

// Whoever touches a mapped file that someone has truncated gets SIGBUS. While one of these lives,
// its file is grown back instead, and reads as zeros. Any other SIGBUS goes where it went before.
class Regrowth {
 public:
  Regrowth(Descriptor file, std::span<std::byte> mapping);
  Regrowth(const Regrowth&) = delete;
  ~Regrowth();

  // True if the fault was this file's, and is mended. Safe in a signal handler.
  bool mend(const void* fault) const;

 private:
  Descriptor file_;
  std::span<std::byte> mapping_;
};

}  // namespace sluice::share
