#include "sluice/version.h"

namespace sluice {

const char* version() { return SLUICE_VERSION; }

}  // namespace sluice
