#pragma once

namespace sluice::loop {

// What lowering and fusion need to know of a device.
struct Target {
  bool is_gpu = false;
  int workers = 1;  // Threads of a CPU, or multiprocessors of a GPU.
  bool has_tensor_cores = false;
};

}  // namespace sluice::loop
