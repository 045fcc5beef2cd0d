#include "runtime/host.h"

#include <utility>
#include <vector>

#include "runtime/device.h"

namespace sluice::runtime {
namespace {

class PlainHost : public Host {
 public:
  explicit PlainHost(std::shared_ptr<Device> device) : device_(std::move(device)) {}

  Memory allocate(const TensorSpec& spec, Stream stream) override {
    Memory memory = device_->allocate(spec.span_bytes(), stream);
    if (const auto retained = retained_.lock()) retained->push_back(memory);
    return memory;
  }

  bool reads_host_memory() const override { return !device_->target().is_gpu; }

  std::shared_ptr<void> isolate(Stream, Stream, const std::function<void()>& work) override {
    const auto retained = std::make_shared<std::vector<Memory>>();
    retained_ = retained;
    work();
    retained_.reset();
    return retained;
  }

 private:
  std::shared_ptr<Device> device_;
  static inline thread_local std::weak_ptr<std::vector<Memory>> retained_;
};

}  // namespace

std::shared_ptr<Host> make_plain_host(std::shared_ptr<Device> device) {
  return std::make_shared<PlainHost>(std::move(device));
}

}  // namespace sluice::runtime
