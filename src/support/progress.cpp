#include "support/progress.h"

#include <unistd.h>

#include <algorithm>
#include <cstdio>

#include "support/log.h"

namespace sluice {
namespace {

thread_local int tasks_in_progress = 0;

// The cursor goes back to the start, so that a warning or a prompt takes the line over.
void draw_line(const std::string& text) { std::fputs((text + "\033[K\r").c_str(), stderr); }

}  // namespace

Progress::Progress(std::string task, double total)
    : task_(std::move(task)),
      total_(total),
      visible_(tasks_in_progress++ == 0 && isatty(STDERR_FILENO) &&
               log::enabled(log::Level::kWarn)) {}

Progress::~Progress() {
  --tasks_in_progress;
  if (drawn_) draw_line("");
}

void Progress::reach(double done) {
  done_ = std::min(done, total_);
  if (!visible_ || done_ <= 0 || Clock::now() < next_) return;
  const std::chrono::duration<double> elapsed = Clock::now() - start_;
  draw_line(fmt::format("{}: {:.0f}%, about {:.0f} s left", task_, 100 * done_ / total_,
                        elapsed.count() * (total_ - done_) / done_));
  drawn_ = true;
  next_ = Clock::now() + std::chrono::milliseconds(200);
}

}  // namespace sluice
