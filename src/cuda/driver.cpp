#include "cuda/driver.h"

#include <dlfcn.h>

namespace sluice::cuda {

void* find_symbol(void* library, const char* name) {
  void* symbol = dlsym(library, name);
  if (!symbol) fail<Error>("an NVIDIA library is too old: it has no {}", name);
  return symbol;
}

const gpu::Driver& driver() {
  static void* const library = load_nvidia_library(gpu::kDriverFile);
  static const gpu::Driver loaded([](const char* name) { return dlsym(library, name); });
  return loaded;
}

}  // namespace sluice::cuda
