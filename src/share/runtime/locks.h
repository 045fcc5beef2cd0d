#pragma once

#include <pthread.h>

#include <mutex>
#include <unordered_map>
#include <utility>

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

// A copy of what `read` gives, made under the lock.
auto with_lock(auto& mutex, const auto& read) {
  const std::lock_guard lock(mutex);
  return read();
}

// A table for any thread. A missing value reads as `Value()`. What is replaced or taken is handed
// back, so that its destructor runs outside the lock.
template <class Key, class Value>
class LockedMap {
 public:
  Value find(const Key& key) {
    const std::lock_guard lock(mutex_);
    const auto found = table_.find(key);
    return found == table_.end() ? Value() : found->second;
  }
  Value put(const Key& key, Value value) {
    const std::lock_guard lock(mutex_);
    return std::exchange(table_[key], std::move(value));
  }
  // Gives the value that the key has afterwards.
  Value put_if_missing(const Key& key, Value value) {
    const std::lock_guard lock(mutex_);
    return table_.try_emplace(key, std::move(value)).first->second;
  }
  auto take(const Key& key) {
    const std::lock_guard lock(mutex_);
    return table_.extract(key);
  }
  void clear_if_over(size_t limit) {
    const std::lock_guard lock(mutex_);
    if (table_.size() > limit) table_.clear();
  }

 private:
  BriefMutex mutex_;
  std::unordered_map<Key, Value> table_;
};

// The one object of its type. It is never destroyed: the program's threads may outlive its statics.
template <class T>
T& immortal() {
  static T* const instance = new T;
  return *instance;
}

}  // namespace sluice::share
