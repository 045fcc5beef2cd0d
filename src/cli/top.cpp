#include <unistd.h>

#include <memory>

#include "cli/command.h"
#include "share/ipc/state_folder.h"
#include "share/tools/snapshot.h"
#include "support/error.h"

namespace sluice::cli {
namespace {

using namespace std::chrono_literals;

struct TopFlags {
  bool once = false;
  bool json = false;
  bool prometheus = false;
};

int top(const TopFlags& flags) {
  if (flags.json && flags.prometheus) fail("top takes --json or --prometheus, not both");
  const std::filesystem::path folder = share::StateFolder().prepare();
  const auto write = flags.json         ? share::as_json
                     : flags.prometheus ? share::as_prometheus
                                        : share::as_table;
  const bool is_live = !flags.once && !flags.json && !flags.prometheus && isatty(STDOUT_FILENO);

  constexpr std::string_view kClearScreen = "\x1b[H\x1b[2J";
  for (auto interval = 250ms;; interval = 1s) {
    fmt::print("{}{}", is_live ? kClearScreen : "", write(share::take_snapshot(folder, interval)));
    if (!is_live) return 0;
    std::fflush(stdout);
  }
}

const Command top_command("top", "Show what the clients of each GPU are doing", [](Flags& declare) {
  auto flags = std::make_shared<TopFlags>();
  declare.toggle("--once", flags->once, "Print one table, as happens when there is no terminal");
  declare.toggle("--json", flags->json, "Print one JSON object");
  declare.toggle("--prometheus", flags->prometheus, "Print metrics for node_exporter");
  return Action([flags] { return top(*flags); });
});

}  // namespace
}  // namespace sluice::cli
