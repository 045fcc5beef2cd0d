#include "cli/command.h"

#include <CLI/CLI.hpp>

#include "sluice/version.h"
#include "support/error.h"
#include "support/text.h"

namespace sluice::cli {

void Flags::toggle(const std::string& name, bool& value, const std::string& help) {
  app_.add_flag(name, value, help);
}

void Flags::required(const std::string& name, std::string& value, const std::string& help) {
  app_.add_option(name, value, help)->required();
}

void Flags::optional(const std::string& name, std::string& value, const std::string& help) {
  app_.add_option(name, value, help)->capture_default_str();
}

void Flags::optional(const std::string& name, std::optional<int64_t>& value,
                     const std::string& help) {
  app_.add_option_function<int64_t>(name, [&value](int64_t given) { value = given; }, help);
}

void Flags::optional(const std::string& name, double& value, const std::string& help) {
  app_.add_option(name, value, help)->capture_default_str();
}

void Flags::setting(const std::string& name, std::optional<std::string>& value,
                    const std::string& preset, const std::string& help) {
  if (preset == "false") {
    app_.add_flag_function(
        name, [&value](int64_t count) { value = count > 0 ? "true" : "false"; }, help);
  } else {
    app_.add_option_function<std::string>(
            name, [&value](const std::string& given) { value = given; }, help)
        ->default_str(preset);
  }
}

void Flags::choice(const std::string& name, std::string& value,
                   const std::vector<std::string>& choices, const std::string& help) {
  app_.add_option(name, value, help)->check(CLI::IsMember(choices))->capture_default_str();
}

void Flags::repeated(const std::string& name, std::vector<std::string>& values,
                     const std::string& help) {
  app_.add_option(name, values, help)->allow_extra_args(false);
}

void Flags::remainder(const std::string& name, std::vector<std::string>& words,
                      const std::string& help) {
  // CLI11 would split a word such as "[a,b]", so take each one as it was typed.
  app_.prefix_command();
  app_.footer(name + ": " + help);
  struct WithRemainder : CLI::Formatter {
    std::string make_usage(const CLI::App*, std::string command) const override {
      return "Usage: " + command + " [OPTIONS] " + remainder + "\n";
    }
    std::string remainder;
  };
  const auto formatter = std::make_shared<WithRemainder>();
  formatter->remainder = name;
  app_.formatter(formatter);
  app_.parse_complete_callback([&app = app_, &tail = tail_, &words] {
    words = app.remaining();
    words.insert(words.end(), tail.begin(), tail.end());
  });
}

Command::Command(const char* name, const char* summary, Action (*declare)(Flags&))
    : summary(summary), declare(declare) {
  all()[name] = this;
}

std::map<std::string, const Command*>& Command::all() {
  static std::map<std::string, const Command*> commands;
  return commands;
}

int dispatch(int argc, char** argv) {
  CLI::App app("Share a GPU between programs, and compile models for GPUs, CPUs and NPUs",
               "sluice");
  app.set_version_flag("--version", version());
  app.require_subcommand(1);

  char** const dashes = std::find(argv, argv + argc, std::string_view("--"));
  const std::vector<std::string> tail(dashes, argv + argc);

  std::map<const CLI::App*, Action> actions;
  for (const auto& [name, command] : Command::all()) {
    CLI::App* subcommand = app.add_subcommand(name, command->summary);
    Flags flags(*subcommand, tail);
    actions[subcommand] = command->declare(flags);
    if (argc > 1 && name == argv[1] && subcommand->get_prefix_command()) argc = dashes - argv;
  }

  if (argc > 1 && argv[1][0] != '-' && !Command::all().contains(argv[1])) {
    std::vector<std::string_view> names;
    for (const auto& [name, command] : Command::all()) names.push_back(name);
    fail("there is no subcommand '{}'{} (see --help)", argv[1], suggestion(argv[1], names));
  }
  try {
    app.parse(argc, argv);
  } catch (const CLI::Success& request) {
    return app.exit(request);
  } catch (const CLI::ParseError& mistake) {
    fail("{} (see --help)", mistake.what());
  }
  return actions.at(app.get_subcommands().front())();
}

}  // namespace sluice::cli
