#include "gpu/loader.h"

#include <dlfcn.h>

#include <atomic>
#include <filesystem>
#include <string>

#include "support/error.h"

namespace sluice::gpu {
namespace {

// The program or library that holds this code.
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

void* loaded_driver() {
  static std::atomic<void*> library = nullptr;
  if (!library) library = dlopen(kDriverFile, RTLD_LAZY | RTLD_NOLOAD);
  if (!library) dlerror();
  return library;
}

std::string uuid_text(std::span<const char, 16> bytes) {
  std::string text = "GPU";
  for (int i = 0; i < 16; ++i) {
    const bool starts_group = i == 0 || i == 4 || i == 6 || i == 8 || i == 10;
    text += fmt::format("{}{:02x}", starts_group ? "-" : "", static_cast<uint8_t>(bytes[i]));
  }
  return text;
}

}  // namespace sluice::gpu
