#pragma once

#include <map>

#include "share/slicing/cudnn_engine.h"

namespace sluice::share {

// An execution plan for fused attention, forward or backward. Its tensors are batch x heads x
// tokens x features, and neither sequences nor groups of heads meet, so the same engine can run it
// a few of them at a time. Slices are equal, since each shape costs cuDNN a compilation.
class Attention : public SlicedPlan {
 public:
  // Null for any other plan, and for one with dropout, ragged tensors or a paged cache.
  static std::unique_ptr<Attention> of(void* library, const Recipe& plan, void* engine_config);

  bool is_safe(const Recipe& plan) const override;
  int execute(const Call& call, const SliceRequest& request) override;

 private:
  using Parts = std::array<int64_t, 2>;  // Into how many the batch and the heads are divided.

  explicit Attention(std::shared_ptr<const Recipe> graph)
      : graph_(std::move(graph)), cost_(cost_of(*graph_)) {}

  bool take_operation(const Recipe& operation);
  bool take_tensor(const Recipe& tensor, bool is_written);
  Parts choose_parts(const SliceRequest& request) const;
  int64_t offset_of(int64_t id, Parts parts, Parts index) const;
  bool is_aligned(Parts parts) const;
  void* plan_for(const Call& call, Parts parts, const Client& client);
  int run_slice(const Call& call, void* plan, Parts parts, Parts index) const;

  std::shared_ptr<const Recipe> graph_;
  Cost cost_;
  std::optional<CudnnEngine> engine_;
  std::map<int64_t, const Recipe*> stored_;  // The tensors in memory, by their ids.
  Parts units_{};     // The most parts: the sequences, and the groups of heads.
  int64_t rows_ = 0;  // Of queries, over all sequences and heads.
  int matmuls_ = 0;
  bool is_masked_by_position_ = false;

  std::mutex mutex_;
  std::map<Parts, std::optional<CudnnDescriptor>> plans_;
};

}  // namespace sluice::share
