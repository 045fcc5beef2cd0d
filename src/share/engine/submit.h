#pragma once

#include <vector>

#include "share/engine/process.h"

// The way from a hook to the scheduler.
namespace sluice::share {

// While one lives, everything that the thread issues is one operation: a library call counts once,
// however many kernels it launches. Of nested ones the outermost counts.
class LibraryCall {
 public:
  explicit LibraryCall(const Caller& caller);
  LibraryCall(const LibraryCall&) = delete;
  ~LibraryCall();

 private:
  friend class Submission;

  Caller caller_;
  Ticket ticket_;
};

// While one lives, what the thread issues is noted and not run. This shows which kernels a library
// would pick, at no cost in GPU time or memory, and even during a capture.
class Rehearsal {
 public:
  Rehearsal();
  Rehearsal(const Rehearsal&) = delete;
  ~Rehearsal();

  // False once the program has been seen to get a launch function that we don't hook.
  static bool is_safe() { return safe_; }
  static void forbid() { safe_ = false; }
  // Takes note of the work, if this thread is rehearsing.
  static bool absorbs(const Work& work);

  // Stops rehearsing, and gives what was noted.
  std::vector<Work> end();

 private:
  std::vector<Work> noted_;
  static inline std::atomic<bool> safe_ = true;
};

// Brackets one driver call that gives the GPU work.
class Submission {
 public:
  Submission(const Work& work, CUstream stream);
  Submission(const Submission&) = delete;

  bool is_confined() const { return confined_lane_ != nullptr; }
  CUresult launch_confined(const Enclosure::Launch& launch);
  CUresult finish(CUresult result);

 private:
  Lane* confined_lane_ = nullptr;
  Ticket ticket_;
};

// False where a library's hook has nothing to add: nothing is scheduled, the call is nested, or
// the client is coasting.
bool wants_library_call();

// Says what the thread's next operation costs.
void declare_next_operation(Cost cost);

// The stream that the thread's work on `stream` really goes to. A default stream must be given
// by its handle, not as null.
CUstream destination(CUstream stream);

// The client that work on `stream` belongs to, or null. Safe during a capture.
Client* client_of(CUstream stream);

// Tells the scheduler that the thread is back from a call that waits for the GPU.
void note_synchronisation(Nanos called);

// Schedules `work`, which `issue(stream)` hands to the driver. Movable work may be given another
// stream than its own.
template <class Issue>
CUresult submit(const Work& work, CUstream stream, Issue issue) {
  if (Rehearsal::absorbs(work)) return CUDA_SUCCESS;
  Submission submission(work, stream);
  return submission.finish(submission.is_confined() ? submission.launch_confined(issue)
                                                    : issue(stream));
}

}  // namespace sluice::share
