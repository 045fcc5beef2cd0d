#pragma once

#include <pthread.h>

namespace sluice::share {

// For a lock that is only ever held for a moment. It spins before it sleeps, since waking a thread
// takes longer than ten launches.
class BriefMutex {
 public:
  BriefMutex() = default;
  BriefMutex(const BriefMutex&) = delete;

  void lock() { pthread_mutex_lock(&mutex_); }
  void unlock() { pthread_mutex_unlock(&mutex_); }

 private:
  pthread_mutex_t mutex_ = PTHREAD_ADAPTIVE_MUTEX_INITIALIZER_NP;
};

}  // namespace sluice::share
