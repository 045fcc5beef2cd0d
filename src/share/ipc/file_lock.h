#pragma once

#include <sys/file.h>

#include "share/timing.h"
#include "support/files.h"

namespace sluice::share {

// An exclusive lock that gives up in time, since its holder may be a stopped process.
class FileLock {
 public:
  FileLock(const Descriptor& file, Nanos longest_wait) : file_(file) {
    const Nanos deadline = system_clock().now() + longest_wait;
    while (!(held_ = flock(file.get(), LOCK_EX | LOCK_NB) == 0) && errno == EWOULDBLOCK &&
           system_clock().now() < deadline) {
      system_clock().sleep(timing::kRetryPause);
    }
  }
  FileLock(const FileLock&) = delete;
  ~FileLock() {
    if (held_) flock(file_.get(), LOCK_UN);
  }

  explicit operator bool() const { return held_; }

 private:
  const Descriptor& file_;
  bool held_ = false;
};

}  // namespace sluice::share
