#include <fmt/format.h>

#include "cli/command.h"
#include "sluice/error.h"

int main(int argc, char** argv) {
  try {
    return sluice::cli::dispatch(argc, argv);
  } catch (const std::exception& error) {
    fmt::print(stderr, "sluice: {}\n", error.what());
    return dynamic_cast<const sluice::InputError*>(&error) ? 2 : 1;
  }
}
