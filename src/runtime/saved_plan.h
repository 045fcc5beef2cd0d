#pragma once

#include <array>
#include <map>

#include "runtime/plan.h"
#include "support/json.h"
#include "support/mapped_file.h"

// Plans as JSON, beside one file of weights and one of kernels that several plans may share.
namespace sluice::runtime {

// Tells contents apart, and is the same in every release. It is no defence against a forger.
class Checksum {
 public:
  void add(std::string_view bytes);
  size_t size() const { return size_; }
  std::string text() const;

 private:
  using Lanes = std::array<uint64_t, 4>;
  void absorb(std::string_view block);

  Lanes lanes_ = {1, 2, 3, 4};
  std::string rest_;  // Less than a block.
  size_t size_ = 0;
};

std::string checksum_of(std::string_view bytes);

Json size_to_json(const graph::Size& size);
graph::Size size_from_json(const Json& json);
Json shape_to_json(const graph::Shape& shape);
graph::Shape shape_from_json(const Json& json);
DType dtype_from_json(const Json& json);

class PlanWriter {
 public:
  explicit PlanWriter(const Device& device) : device_(device) {}

  // An UnsupportedError if the schedule calls a framework.
  Json add(const loop::Schedule& schedule);
  // Equal tensors are stored once.
  Json add(const Tensor& tensor);

  void write_weights(const Sink& sink) const;
  // For PlanReader: the kernels of all plans, as a list and as machine code.
  Json kernel_list() const;
  std::string compile_kernels() const;

 private:
  const Device& device_;
  std::vector<KernelCode> kernels_;
  std::map<std::string, size_t> kernel_numbers_;
  std::vector<std::pair<size_t, Tensor>> weights_;  // With their offsets.
  std::multimap<std::string, size_t> weights_by_checksum_;
  size_t weight_bytes_ = 0;
};

// A schedule whose kernels are built, and hold no loop IR.
struct SavedPlan {
  loop::Schedule schedule;
  std::map<int, Plan::BuiltKernel> kernels;  // By step.
};

// It trusts what it is given, as it must the kernels.
class PlanReader {
 public:
  PlanReader(Device& device, const Json& kernel_list, const std::filesystem::path& kernels,
             std::shared_ptr<MappedFile> weights);

  SavedPlan plan(const Json& json) const;
  // A view of the weights' file.
  Tensor tensor(const Json& json) const;

 private:
  std::vector<KernelCode> kernels_;
  std::vector<void*> functions_;
  std::shared_ptr<MappedFile> weights_;
};

}  // namespace sluice::runtime
