#pragma once

#include <sys/file.h>

#include <thread>

#include "share/clock.h"
#include "support/files.h"

namespace sluice::share {

// An exclusive lock that gives up in time, since its holder may be a stopped process.
class FileLock {
 public:
  FileLock(const Descriptor& file, Nanos patience) : file_(file) {
    const Nanos deadline = now() + patience;
    while (!(held_ = flock(file.get(), LOCK_EX | LOCK_NB) == 0) && errno == EWOULDBLOCK &&
           now() < deadline) {
      std::this_thread::sleep_for(1ms);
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
