#include "share/trace.h"

#include <fcntl.h>
#include <unistd.h>

#include <bit>

#include "share/file_lock.h"
#include "support/document.h"
#include "support/error.h"

namespace sluice::share {
namespace {

constexpr std::string_view kTraceHead =
    R"({"sluice_trace_version": 1, "traceEvents": [)"
    "\n"
    R"({"ph": "M", "name": "process_name", "pid": 0, "args": {"name": "sluice"}})";
constexpr std::string_view kTraceTail = "\n]}\n";
constexpr size_t kMostUnwritten = 64 << 20;
constexpr const char* kKindNames[] = {"kernel", "library", "collective", "graph", "copy", "memset"};

double microseconds(Nanos span) { return static_cast<double>(span.count()) / 1e3; }

}  // namespace

Trace::Trace(const std::filesystem::path& path)
    : path_(path), file_(open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666)) {
  if (!file_) fail_with_errno<InputError>(fmt::format("can't write the trace {}", path.string()));
  flush();
}

void Trace::name_client(uint32_t client, std::string_view name) {
  add(fmt::format(R"({{"ph": "M", "name": "process_name", "pid": {}, "args": {{"name": {}}}}})",
                  client, json_quoted(name)));
}

void Trace::add_operation(Track track, const Profile& profile, Nanos start, Nanos duration) {
  add(fmt::format(R"({{"ph": "X", "name": {}, "cat": "{}", "pid": {}, "tid": {}, "ts": {:.3f}, )"
                  R"("dur": {:.3f}, "args": {{"sms": {}, "flops": {:.0f}, "bytes": {:.0f}}}}})",
                  json_quoted(profile.id), kKindNames[static_cast<int>(profile.kind)], track.client,
                  track.stream, microseconds(start), microseconds(duration), profile.sm_needed,
                  profile.cost.flops, profile.cost.bytes));
}

void Trace::add_gate_change(uint32_t client, Mask admitted, Nanos time) {
  add(fmt::format(R"({{"ph": "C", "name": "gate", "pid": {}, "ts": {:.3f}, )"
                  R"("args": {{"classes admitted": {}}}}})",
                  client, microseconds(time), std::popcount(admitted & kAdmitAll)));
}

void Trace::add(const std::string& event) {
  const std::lock_guard lock(mutex_);
  if (unwritten_.size() < kMostUnwritten) unwritten_.append(",\n").append(event);
}

// Where the next event goes: zero in an empty file.
off_t Trace::end_of_events() const {
  const off_t size = lseek(file_.get(), 0, SEEK_END);
  if (size == 0) return 0;
  std::string head(kTraceHead.size(), '\0');
  if (pread(file_.get(), head.data(), head.size(), 0) < 0 || head != kTraceHead) {
    fail("{} is not a trace of `sluice run`, so it is left as it is", path_.string());
  }
  // Events end at the last line that is whole: a writer may have been killed in the middle of one.
  std::string end(std::min<off_t>(size, 1 << 16), '\0');
  const off_t from = size - static_cast<off_t>(end.size());
  if (pread(file_.get(), end.data(), end.size(), from) < 0) fail_with_errno("can't read the trace");
  const size_t last = end.rfind(end.ends_with(kTraceTail) ? kTraceTail : ",\n");
  return last == end.npos ? size : from + static_cast<off_t>(last);
}

void Trace::flush() {
  const FileLock turn(file_, 200ms);
  if (!turn) return;

  const off_t end = end_of_events();
  std::string text(end == 0 ? kTraceHead : "");
  {
    const std::lock_guard lock(mutex_);
    text += std::exchange(unwritten_, {});
  }
  if (text.empty()) return;

  const auto finish_with = [&](std::string_view last) {
    return pwrite(file_.get(), last.data(), last.size(), end) == std::ssize(last) &&
           ftruncate(file_.get(), end + std::ssize(last)) == 0;
  };
  if (finish_with(text.append(kTraceTail))) return;
  finish_with(end == 0 ? "" : kTraceTail);
  fail<Error>("can't write the trace {}: is the disk full?", path_.string());
}

}  // namespace sluice::share
