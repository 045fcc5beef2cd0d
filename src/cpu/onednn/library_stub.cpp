#include "cpu/library.h"
#include "support/log.h"

namespace sluice::cpu {

std::shared_ptr<runtime::Library> open_library() {
  log::warn("this build has no oneDNN, so matmuls and convolutions run as plain loops");
  return nullptr;
}

}  // namespace sluice::cpu
