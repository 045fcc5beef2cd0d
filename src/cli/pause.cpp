#include "share/tools/pause.h"

#include <memory>

#include "cli/command.h"
#include "share/ipc/state_folder.h"

namespace sluice::cli {
namespace {

template <bool kIsPaused>
Action declare_pausing(Flags& declare) {
  auto client = std::make_shared<std::string>();
  declare.required("name", *client, "The client's name in `sluice top`, or its id or pid");
  return [client] {
    fmt::print("{}\n", share::set_paused(share::StateFolder().prepare(), *client, kIsPaused));
    return 0;
  };
}

const Command pause_command("pause",
                            "Stop a client's GPU work, and swap its memory out if it can be",
                            declare_pausing<true>);
const Command resume_command("resume", "Let a paused client go on", declare_pausing<false>);

}  // namespace
}  // namespace sluice::cli
