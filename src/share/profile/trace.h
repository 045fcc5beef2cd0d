#pragma once

#include <filesystem>
#include <mutex>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>

#include "share/profile/profile.h"
#include "support/files.h"

namespace sluice::share {

// A timeline in the Chrome trace format, which Perfetto opens. Any number of processes may add to
// one file, and it is whole JSON after each flush.
class Trace {
 public:
  // A row of the timeline: a client on a GPU, and a stream of it.
  struct Track {
    uint32_t client;
    uint32_t stream;
  };

  // An InputError if the file can't be written, or holds something else.
  explicit Trace(const std::filesystem::path& path);

  void name_client(uint32_t client, std::string_view name);
  void add_operation(Track track, const Profile& profile, Nanos start, Nanos duration);
  void add_gate_change(uint32_t client, Mask admitted, Nanos time);
  void add_memory_change(uint32_t client, uint64_t resident, uint64_t swapped, Nanos time);
  void add_swap(uint32_t client, const char* name, uint64_t bytes, Nanos start, Nanos duration);
  void flush();

 private:
  void add(const nlohmann::ordered_json& event);
  off_t end_of_events(const Descriptor& file) const;

  std::filesystem::path path_;
  std::mutex mutex_;
  std::string unwritten_;
};

}  // namespace sluice::share
