#pragma once

#include <random>
#include <span>
#include <string_view>

#include "graph/attributes.h"

// Ops that loops over fixed ranges do badly or can't do. They run on the host, between the compiled
// stages of a model. Compiled folders name them, so their names and operands never change.
namespace sluice::onnx {

struct HostArguments {
  std::span<const Tensor> operands;
  graph::Ints numbers;
  std::minstd_rand0* random = nullptr;
};

struct HostResults {
  std::vector<Tensor> tensors;
  graph::Ints sizes;  // That depend on data.
};

//   name           operands                 numbers         tensors                     sizes
//   sizes          int64 values                                                         the values
//   nonzero        bool [n]                                 positions [count]           count
//   top_k          x [..., n]               k, largest      positions [..., k]
//   suppress       boxes, scores, most,     centered        selections [count, 3]       count
//                  overlap, least score
//   unique         rows [n, m]              sorted          firsts, inverse, counts     count
//   determinant    float64 [..., n, n]                      float64 [...]
//   fourier        float64 [..., n, 2]                      float64 [..., n, 2]
//   uniform                                 seed, shape...  float32 in [0, 1)
//   normal                                  seed, shape...  float32
HostResults run_host_op(std::string_view name, const HostArguments& arguments);

// The seed of a random op that names none.
inline constexpr int64_t kNoSeed = -1;
inline bool is_random_op(std::string_view name) { return name == "uniform" || name == "normal"; }

// These two bracket the stages of a loop's body, and whoever runs the stages runs them.
//   loop_begin     most turns, go on, state...     gives turn, state...
//   loop_end       go on, state..., slices...      gives state..., stacked slices..., and the turns
inline constexpr std::string_view kLoopBegin = "loop_begin", kLoopEnd = "loop_end";

}  // namespace sluice::onnx
