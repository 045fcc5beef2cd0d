#include "cuda/driver.h"

#include <dlfcn.h>

#include <filesystem>
#include <string>

#include "support/error.h"

namespace sluice::cuda {
namespace {

// The program or Python extension that holds this code.
std::filesystem::path own_file() {
  Dl_info info{};
  dladdr(reinterpret_cast<void*>(&own_file), &info);
  const std::filesystem::path file = info.dli_fname;
  return std::filesystem::canonical(file.extension() == ".so" ? file : "/proc/self/exe");
}

}  // namespace

void* load_nvidia_library(const char* file_name) {
  if (void* library = dlopen(file_name, RTLD_NOW)) return library;
  const std::string cause = dlerror();
  const std::filesystem::path folder = own_file().parent_path();
  for (const char* wheels : {"../nvidia", "../../nvidia"}) {
    for (const char* wheel : {"cu13/lib", "cudnn/lib"}) {
      const std::filesystem::path file = folder / wheels / wheel / file_name;
      if (void* library = dlopen(file.c_str(), RTLD_NOW)) return library;
    }
  }
  fail<Error>("CUDA is not available: {}", cause);
}

void* find_symbol(void* library, const char* name) {
  void* symbol = dlsym(library, name);
  if (!symbol) fail<Error>("an NVIDIA library is too old: it has no {}", name);
  return symbol;
}

const Driver& driver() {
  static const Driver loaded;
  return loaded;
}

void check(CUresult result, std::string_view action) {
  if (result == CUDA_SUCCESS) return;
  const char* message = nullptr;
  driver().cuGetErrorString(result, &message);
  fail<Error>("{}: {}", action, message ? message : "unknown CUDA error");
}

bool is_capturing(CUstream stream) {
  CUstreamCaptureStatus status{};
  return driver().cuStreamIsCapturing(stream, &status) != CUDA_SUCCESS ||
         status != CU_STREAM_CAPTURE_STATUS_NONE;
}

}  // namespace sluice::cuda
