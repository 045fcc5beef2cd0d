#include "support/error.h"

namespace sluice {

void fail_assertion(const char* condition, const char* file, int line) {
  fail<InternalError>("internal error at {}:{}: expected {}", file, line, condition);
}

}  // namespace sluice
