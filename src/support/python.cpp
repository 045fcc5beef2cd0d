#include "support/python.h"

#include <cstdlib>
#include <filesystem>

namespace sluice {

std::string find_python() {
  namespace fs = std::filesystem;
  if (const char* chosen = std::getenv("SLUICE_PYTHON"); chosen && *chosen) return chosen;
  std::error_code ignored;
  for (fs::path folder = fs::read_symlink("/proc/self/exe", ignored); folder.has_relative_path();
       folder = folder.parent_path()) {
    if (folder.filename() != "site-packages") continue;
    const fs::path python = (folder / "../../../bin/python3").lexically_normal();
    if (fs::exists(python, ignored)) return python;
  }
  return "python3";
}

}  // namespace sluice
