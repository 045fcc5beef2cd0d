#pragma once

#include <cublasLt.h>

#include "share/slicing/slicer.h"

// Matmuls in cuBLASLt's terms, which also serve to pin an algorithm for plain cuBLAS.
namespace sluice::share {

// Zero for a type whose matmuls are never cut: block scales and packing would have to follow.
int64_t element_size(cudaDataType type);

// Emulated arithmetic scales by what it finds in the operands, so a slice could round otherwise.
bool is_plain_arithmetic(cublasComputeType_t compute);

// How a matrix is stored. Distances are in elements.
struct Storage {
  cudaDataType type = CUDA_R_32F;
  bool is_transposed = false;
  int64_t leading_dimension = 0;
  int64_t batch_stride = 0;
  int32_t order = CUBLASLT_ORDER_COL;

  Operand operand(const void* data) const;
};

// All of a cublasLtMatmul call but the sizes and addresses, which a Matmul has.
struct LtCall {
  void* library;
  cublasLtHandle_t handle;
  cublasLtMatmulDesc_t operation;
  const void *alpha, *beta;
  Storage a, b, c, d;
  void* workspace;
  size_t workspace_size;
  cudaStream_t stream;

  int run(const Matmul& matmul, const cublasLtMatmulAlgo_t* algorithm) const;
  int run(const Matmul& matmul, const Algorithm& algorithm) const;
  std::vector<Algorithm> algorithms(const Matmul& matmul) const;
};

// The values of these descriptors' attributes, for a plan's key. Nothing if one that is not known
// to be safe in slices differs from its default. The library is asked which attributes it has, so
// this covers those of later releases too.
std::optional<std::string> vetted_attributes(void* library, cublasLtMatmulDesc_t operation,
                                             std::span<const cublasLtMatrixLayout_t> layouts);

}  // namespace sluice::share
