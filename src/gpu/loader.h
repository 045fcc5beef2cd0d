#pragma once

#include <span>
#include <string>

// NVIDIA's libraries are loaded at run time, so that one build also serves machines without them.
namespace sluice::gpu {

constexpr const char* kDriverFile = "libcuda.so.1";

// From the loader's path, or else from NVIDIA's wheels beside this package. An Error if absent.
void* load_nvidia_library(const char* file_name);

// Null unless the program has loaded the driver already.
void* loaded_driver();

// As nvidia-smi writes it.
std::string uuid_text(std::span<const char, 16> bytes);

}  // namespace sluice::gpu
