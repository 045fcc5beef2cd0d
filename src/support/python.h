#pragma once

#include <string>

namespace sluice {

// SLUICE_PYTHON, or else the Python that this program is installed in, or else python3.
std::string find_python();

}  // namespace sluice
