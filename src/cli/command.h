#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace CLI {
class App;
}

namespace sluice::cli {

// The flags of one subcommand. Only this class includes CLI11, which is slow to compile.
// A name is "--flag", "-f,--flag" or, for a positional argument, a bare word.
class Flags {
 public:
  Flags(CLI::App& app, const std::vector<std::string>& tail) : app_(app), tail_(tail) {}

  void toggle(const std::string& name, bool& value, const std::string& help);
  void required(const std::string& name, std::string& value, const std::string& help);
  void optional(const std::string& name, std::string& value, const std::string& help);
  void optional(const std::string& name, std::optional<int64_t>& value, const std::string& help);
  void optional(const std::string& name, double& value, const std::string& help);
  // It stays empty unless the flag is given. A `preset` of "false" makes it a toggle.
  void setting(const std::string& name, std::optional<std::string>& value,
               const std::string& preset, const std::string& help);
  void choice(const std::string& name, std::string& value, const std::vector<std::string>& choices,
              const std::string& help);
  void repeated(const std::string& name, std::vector<std::string>& values, const std::string& help);
  // Everything from the first positional argument on, with any "--" left in.
  void remainder(const std::string& name, std::vector<std::string>& words, const std::string& help);

 private:
  CLI::App& app_;
  const std::vector<std::string>& tail_;  // From "--" on.
};

// Runs after parsing and gives the exit status.
using Action = std::function<int()>;

// A subcommand. Defining one at namespace scope adds it to the program.
struct Command {
  Command(const char* name, const char* summary, Action (*declare)(Flags&));

  static std::map<std::string, const Command*>& all();

  const char* summary;
  Action (*declare)(Flags&);
};

// Parses the command line and runs the subcommand that it names.
int dispatch(int argc, char** argv);

}  // namespace sluice::cli
