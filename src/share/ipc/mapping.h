#pragma once

#include <cstddef>
#include <utility>

namespace sluice::share {

// Shared memory that a forked child doesn't get. A mapping keeps the locks of the descriptor that
// it was made from, so Sluice holds no descriptor that the program could close or write to.
class Mapping {
 public:
  // With no file, it is zeros that only this process sees.
  explicit Mapping(size_t size, int file = -1);
  Mapping(Mapping&& other) noexcept
      : data_(std::exchange(other.data_, nullptr)), size_(other.size_), guard_(other.guard_) {}
  ~Mapping();

  void* data() const { return data_; }
  // Puts the pages of `other` at this address, at once for all threads.
  void replace(Mapping other);
  // The page at `address` again, at an address of its own.
  static Mapping alias_page(void* address);

  // Touching a truncated file gives SIGBUS. If `fault` is in a mapping, this puts zeros there and
  // gives true. Safe in a signal handler.
  static bool blank(const void* fault);
  // Whether that has happened to these pages, which then have neither their file nor its locks.
  bool is_blank() const;

 private:
  struct Guard;
  static Guard guards_[];

  Mapping(void* data, size_t size);

  void* data_;
  size_t size_;
  Guard* guard_ = nullptr;
};

}  // namespace sluice::share
