#pragma once

#include <cudnn.h>

#include <memory>
#include <span>
#include <vector>

#include "share/runtime/symbols.h"

namespace sluice::share {

// A descriptor of cuDNN's graph API that Sluice itself made. A failure in it or in one of its
// parts shows when it is finalised.
class CudnnDescriptor {
 public:
  CudnnDescriptor(void* library, cudnnBackendDescriptorType_t type) : library_(library) {
    void* made = nullptr;
    is_valid_ = !SLUICE_SIBLING(library, cudnnBackendCreateDescriptor)(type, &made);
    if (is_valid_) handle_.reset(made, SLUICE_SIBLING(library, cudnnBackendDestroyDescriptor));
  }

  void set(cudnnBackendAttributeName_t name, cudnnBackendAttributeType_t type, int64_t count,
           const void* values) {
    is_valid_ = is_valid_ && !SLUICE_SIBLING(library_, cudnnBackendSetAttribute)(
                                 handle(), name, type, count, values);
  }

  void set(cudnnBackendAttributeName_t name, std::vector<CudnnDescriptor> parts) {
    std::vector<void*> handles;
    for (CudnnDescriptor& part : parts) {
      is_valid_ = is_valid_ && part.finalise();
      handles.push_back(parts_.emplace_back(std::move(part)).handle());
    }
    set(name, CUDNN_TYPE_BACKEND_DESCRIPTOR, std::ssize(handles), handles.data());
  }

  bool finalise() { return is_valid_ && !SLUICE_SIBLING(library_, cudnnBackendFinalize)(handle()); }
  void reject() { is_valid_ = false; }
  void* handle() const { return handle_.get(); }

 private:
  void* library_;
  std::vector<CudnnDescriptor> parts_;  // cuDNN doesn't promise to copy them.
  std::shared_ptr<void> handle_;
  bool is_valid_;
};

}  // namespace sluice::share
