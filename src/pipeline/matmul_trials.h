#pragma once

#include <map>

#include "pipeline/compile.h"

namespace sluice {

// Decides between a generated matmul and the library's, as CompileOptions::matmuls says.
class MatmulTrials {
 public:
  explicit MatmulTrials(const CompileOptions& options) : options_(options) {}

  // Whether to generate this MatMul. A shape is timed once at most: the cache keeps the winner.
  bool wins(const graph::Node& matmul);

 private:
  struct Problem;
  bool wins(const Problem& problem) const;
  double seconds_for(const Problem& problem, Matmuls matmuls) const;

  const CompileOptions& options_;
  std::map<std::string, bool> decided_;
};

}  // namespace sluice
