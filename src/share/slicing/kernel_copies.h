#pragma once

#include <list>
#include <map>

#include "share/clock.h"
#include "share/runtime/context.h"
#include "share/slicing/grid.h"

namespace sluice::share {

// What a program has loaded as a module or a library.
struct Image {
  std::string_view bytes;  // In the program's own file, which stays mapped, or else in `storage`.
  std::string storage;
  bool is_nvidias = false;
};

// The images of a process's modules, and the rewritten copies of their long kernels.
class KernelCopies {
 public:
  struct Entry {
    std::optional<KernelCopy> copy;
    const char* why_not = "its copy is being made";
  };

  KernelCopies(const Driver& driver, Clock& clock) : driver_(driver), clock_(clock) {}

  // `owner` is a CUmodule or a CUlibrary.
  void note_loaded(void* owner, bool is_library, std::shared_ptr<const Image> image);
  void note_unloading(void* owner);

  // The first request has the copy made in the background, unless it `waits`.
  std::shared_ptr<const Entry> find(const Context& context, CUfunction kernel, bool waits);

  // For the end of the process.
  void stop() {
    if (Timer* maker = with_lock(mutex_, [&] { return maker_.get(); })) maker->stop();
  }
  // No copy is made while the result lives.
  [[nodiscard]] std::unique_lock<std::mutex> pause() { return std::unique_lock(making_); }

 private:
  using Key = std::pair<const Context*, CUfunction>;
  struct Known {
    std::shared_ptr<const Entry> entry;
    bool is_made = false;
    void* owner = nullptr;
    CUmodule module = nullptr;  // Ours.
  };
  struct Loaded {
    std::shared_ptr<const Image> image;
    bool is_library;
  };

  void make(Key key);
  Nanos make_pending();
  KernelCopy load_copy(Key key, Known& known);
  void* owner_of(CUfunction& kernel, const char*& name);

  const Driver& driver_;
  Clock& clock_;
  std::mutex making_;  // Taken before mutex_.
  BriefMutex mutex_;
  std::map<void*, Loaded> images_;
  std::map<Key, Known> copies_;
  std::list<Key> pending_;
  std::unique_ptr<Timer> maker_;
};

}  // namespace sluice::share
