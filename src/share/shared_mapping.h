#pragma once

#include <cstddef>

#include "support/files.h"

namespace sluice::share {

// A mapped file that its users outlive. Touching a file that someone has truncated gives SIGBUS;
// this one grows back instead, and reads as zeros. Any other SIGBUS goes where it went before.
class SharedMapping {
 public:
  // Throws an InputError if there is no room for the file.
  SharedMapping(Descriptor file, size_t size);
  SharedMapping(const SharedMapping&) = delete;
  ~SharedMapping();

  std::byte* data() const { return data_; }
  const Descriptor& file() const { return file_; }

  // True if the fault was this file's, and is mended. Safe in a signal handler.
  bool mend(const void* fault) const;

 private:
  Descriptor file_;
  size_t size_;
  std::byte* data_ = nullptr;
};

}  // namespace sluice::share
