#include "share/profile/trace.h"

#include <fcntl.h>
#include <unistd.h>

#include <bit>

#include "share/ipc/file_lock.h"
#include "support/error.h"
#include "support/json.h"

namespace sluice::share {
namespace {

constexpr std::string_view kTraceHead =
    R"({"sluice_trace_version": 1, "traceEvents": [)"
    "\n"
    R"({"ph": "M", "name": "process_name", "pid": 0, "args": {"name": "sluice"}})";
constexpr std::string_view kTraceTail = "\n]}\n";
constexpr size_t kMostUnwritten = 64 << 20;
constexpr const char* kKindNames[] = {"kernel", "library", "collective", "graph", "copy", "memset"};

}  // namespace

Trace::Trace(const std::filesystem::path& path) : path_(absolute(path)) { flush(); }

void Trace::name_client(uint32_t client, std::string_view name) {
  add({{"ph", "M"}, {"name", "process_name"}, {"pid", client}, {"args", {{"name", name}}}});
}

void Trace::add_operation(Track track, const Profile& profile, Nanos start, Nanos duration) {
  const auto [flops, bytes] = profile.cost;
  add({{"ph", "X"},
       {"name", profile.id},
       {"cat", kKindNames[static_cast<int>(profile.kind)]},
       {"pid", track.client},
       {"tid", track.stream},
       {"ts", start / 1.0us},
       {"dur", duration / 1.0us},
       {"args",
        {{"sms", profile.sm_needed},
         {"flops", std::llround(flops)},
         {"bytes", std::llround(bytes)}}}});
}

void Trace::add_gate_change(uint32_t client, Mask admitted, Nanos time) {
  add({{"ph", "C"},
       {"name", "gate"},
       {"pid", client},
       {"ts", time / 1.0us},
       {"args", {{"classes admitted", std::popcount(admitted & kAdmitAll)}}}});
}

void Trace::add_memory_change(uint32_t client, uint64_t resident, uint64_t swapped, Nanos time) {
  add({{"ph", "C"},
       {"name", "memory"},
       {"pid", client},
       {"ts", time / 1.0us},
       {"args", {{"resident bytes", resident}, {"swapped bytes", swapped}}}});
}

void Trace::add_swap(uint32_t client, const char* name, uint64_t bytes, Nanos start,
                     Nanos duration) {
  add({{"ph", "X"},
       {"name", name},
       {"cat", "swap"},
       {"pid", client},
       {"tid", 0},
       {"ts", start / 1.0us},
       {"dur", duration / 1.0us},
       {"args", {{"bytes", bytes}}}});
}

void Trace::add(const Json& event) {
  const std::string text = json_text(event);
  const std::lock_guard lock(mutex_);
  if (unwritten_.size() < kMostUnwritten) unwritten_.append(",\n").append(text);
}

// Where the next event goes: zero in an empty file.
off_t Trace::end_of_events(const Descriptor& file) const {
  const off_t size = lseek(file.get(), 0, SEEK_END);
  if (size == 0) return 0;
  std::string head(kTraceHead.size(), '\0');
  if (pread(file.get(), head.data(), head.size(), 0) < 0 || head != kTraceHead) {
    fail("{} is not a trace of `sluice run`, so it is left as it is", path_.string());
  }
  // Events end at the last line that is whole: a writer may have been killed in the middle of one.
  std::string end(std::min<off_t>(size, 1 << 16), '\0');
  const off_t from = size - static_cast<off_t>(end.size());
  if (pread(file.get(), end.data(), end.size(), from) < 0) fail_with_errno("can't read the trace");
  const size_t last = end.rfind(end.ends_with(kTraceTail) ? kTraceTail : ",\n");
  return last == end.npos ? size : from + static_cast<off_t>(last);
}

void Trace::flush() {
  // Opened each time, so that it never stands where the program expects a descriptor of its own.
  const Descriptor file(open(path_.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666));
  if (!file) fail_with_errno<InputError>(fmt::format("can't write the trace {}", path_.string()));
  const FileLock turn(file, timing::kTracePeriod);
  if (!turn) return;

  const off_t end = end_of_events(file);
  std::string text(end == 0 ? kTraceHead : "");
  {
    const std::lock_guard lock(mutex_);
    text += std::exchange(unwritten_, {});
  }
  if (text.empty()) return;

  const auto finish_with = [&](std::string_view last) {
    return pwrite(file.get(), last.data(), last.size(), end) == std::ssize(last) &&
           ftruncate(file.get(), end + std::ssize(last)) == 0;
  };
  if (finish_with(text.append(kTraceTail))) return;
  finish_with(end == 0 ? "" : kTraceTail);
  fail<Error>("can't write the trace {}: is the disk full?", path_.string());
}

}  // namespace sluice::share
