#pragma once

#include <cublasLt.h>

#include <vector>

#include "share/engine/slicer.h"

// Products in cuBLASLt's terms, which also serve to pin an algorithm for plain cuBLAS.
namespace sluice::share {

// Zero for a type whose products are never cut: block scales and packing would have to follow.
int64_t element_size(cudaDataType type);

// How a matrix is stored.
struct Storage {
  cudaDataType type = CUDA_R_32F;
  bool is_transposed = false;
  int64_t leading_dimension = 0;
  int64_t batch_stride = 0;
  int32_t order = CUBLASLT_ORDER_COL;

  Operand operand(const void* data) const;
};

// All of a cublasLtMatmul call but the sizes and addresses, which a Product has.
struct Matmul {
  void* library;
  cublasLtHandle_t handle;
  cublasLtMatmulDesc_t operation;
  const void* alpha;
  const void* beta;
  Storage a, b, c, d;
  void* workspace;
  size_t workspace_size;
  cudaStream_t stream;

  int run(const Product& product, const cublasLtMatmulAlgo_t* algorithm) const;
  int run(const Product& product, const Algorithm& algorithm) const;
  std::vector<Algorithm> algorithms(const Product& product) const;
};

}  // namespace sluice::share
