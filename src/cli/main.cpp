#include <fmt/format.h>

#include "cli/command.h"
#include "support/error.h"

int main(int argc, char** argv) {
  try {
    const int status = sluice::cli::dispatch(argc, argv);
    if (std::fflush(stdout) != 0 || std::ferror(stdout))
      sluice::fail_with_errno("can't write the output");
    return status;
  } catch (const std::exception& error) {
    fmt::print(stderr, "sluice: {}\n", error.what());
    return dynamic_cast<const sluice::InputError*>(&error) ? 2 : 1;
  }
}
