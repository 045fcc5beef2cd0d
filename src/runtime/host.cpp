#include "runtime/host.h"

#include <cstring>
#include <mutex>
#include <string_view>
#include <unordered_map>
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

  // Constants are told apart by their bytes, since each compile folds some of them anew.
  Memory share(const Tensor& constant, const std::function<Memory()>& upload) override {
    const std::string_view bytes(reinterpret_cast<const char*>(constant.data()), constant.nbytes());
    const size_t key = std::hash<std::string_view>()(bytes.substr(0, kHashedBytes)) + bytes.size();
    const std::lock_guard lock(mutex_);
    for (auto [entry, end] = constants_.equal_range(key); entry != end; ++entry) {
      const auto copy = entry->second.lock();
      if (copy && copy->source.nbytes() == bytes.size() &&
          (copy->source.data() == constant.data() ||
           std::memcmp(copy->source.data(), bytes.data(), bytes.size()) == 0))
        return {copy->memory.data, copy};
    }
    if (constants_.size() > 2 * swept_size_) {
      std::erase_if(constants_, [](const auto& entry) { return entry.second.expired(); });
      swept_size_ = constants_.size();
    }
    const auto copy = std::make_shared<Uploaded>(Uploaded{constant, upload()});
    constants_.emplace(key, copy);
    return {copy->memory.data, copy};
  }

 private:
  static constexpr size_t kHashedBytes = 4096;
  struct Uploaded {
    Tensor source;
    Memory memory;
  };

  std::mutex mutex_;
  std::unordered_multimap<size_t, std::weak_ptr<Uploaded>> constants_;
  size_t swept_size_ = 0;
  std::shared_ptr<Device> device_;
  static inline thread_local std::weak_ptr<std::vector<Memory>> retained_;
};

}  // namespace

std::shared_ptr<Host> make_plain_host(std::shared_ptr<Device> device) {
  return std::make_shared<PlainHost>(std::move(device));
}

}  // namespace sluice::runtime
