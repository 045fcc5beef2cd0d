#include <poll.h>
#include <termios.h>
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

// While one lives, keys come at once and aren't shown. Ctrl-C is a key too, so that the terminal is
// always put back.
class Keyboard {
 public:
  Keyboard()
      : is_ours_(tcgetpgrp(STDIN_FILENO) == getpgrp() && tcgetattr(STDIN_FILENO, &before_) == 0) {
    termios keys = before_;
    keys.c_lflag &= ~(ICANON | ECHO | ISIG);
    if (is_ours_) tcsetattr(STDIN_FILENO, TCSANOW, &keys);
  }
  Keyboard(const Keyboard&) = delete;
  ~Keyboard() {
    if (is_ours_) tcsetattr(STDIN_FILENO, TCSAFLUSH, &before_);
  }

  // Waits for that long, unless a key comes.
  bool says_quit(std::chrono::milliseconds wait) const {
    pollfd input{is_ours_ ? STDIN_FILENO : -1, POLLIN};
    char key = 'q';
    if (poll(&input, 1, static_cast<int>(wait.count())) <= 0) return false;
    return read(STDIN_FILENO, &key, 1) <= 0 || key == 'q' ||
           key == static_cast<char>(before_.c_cc[VINTR]);
  }

 private:
  termios before_{};
  bool is_ours_;
};

int top(const TopFlags& flags) {
  if (flags.json && flags.prometheus) fail("top takes --json or --prometheus, not both");
  const std::filesystem::path folder = share::StateFolder().prepare();
  const auto write = flags.json         ? share::as_json
                     : flags.prometheus ? share::as_prometheus
                                        : share::as_table;
  const bool is_live = !flags.once && !flags.json && !flags.prometheus && isatty(STDOUT_FILENO);

  if (!is_live) {
    fmt::print("{}", write(share::take_snapshot(folder, 250ms)));
    return 0;
  }

  constexpr std::string_view kClearScreen = "\x1b[H\x1b[2J";
  const Keyboard keyboard;
  do {
    fmt::print("{}{}\nq quits\n", kClearScreen, write(share::take_snapshot(folder, 400ms)));
    std::fflush(stdout);
  } while (!keyboard.says_quit(600ms));
  return 0;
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
