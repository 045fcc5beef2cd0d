#include "share/tools/pause.h"

#include <unistd.h>

#include <memory>

#include "cli/command.h"
#include "share/ipc/state_folder.h"
#include "share/sizes.h"

namespace sluice::cli {
namespace {

template <bool kIsPaused>
Action declare_pausing(Flags& declare) {
  auto client = std::make_shared<std::string>();
  declare.required("name", *client, "The client's name in `sluice top`, or its id or pid");
  return [client] {
    // The cursor stays at the start of the line, which the next one clears.
    const std::string_view clear = isatty(STDERR_FILENO) ? "\x1b[K" : "";
    const auto show = [&](uint64_t swapped) {
      if (!clear.empty() && swapped > 0)
        fmt::print(stderr, "{}{} on the host\r", clear, share::size_text(swapped));
    };
    const std::string outcome =
        share::set_paused(share::StateFolder().prepare(), *client, kIsPaused, show);
    fmt::print(stderr, "{}", clear);
    fmt::print("{}\n", outcome);
    return 0;
  };
}

const Command pause_command("pause",
                            "Stop a client's GPU work, and swap its memory out if it can be",
                            declare_pausing<true>);
const Command resume_command("resume", "Let a paused client go on", declare_pausing<false>);

}  // namespace
}  // namespace sluice::cli
