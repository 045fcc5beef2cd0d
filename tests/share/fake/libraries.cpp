// Just enough of cuBLAS and NCCL to launch kernels through the driver, as the real ones do.

#include <cublas_v2.h>
#include <nccl.h>

#include <cstring>

#include "fake.h"

namespace {

constexpr int kTile = 128;
// Callers give a deep K to make a product long; only this much of it is really summed.
constexpr int kRealDepth = 4;

struct Sgemm {
  bool transpose_a, transpose_b;
  int m, n, k, lda, ldb, ldc, batch;
  float alpha, beta;
  const float* a;
  const float* b;
  float* c;
  long long stride_a, stride_b, stride_c;
};

void multiply(const FakeKernelArguments& arguments) {
  Sgemm g;
  std::memcpy(&g, arguments.payload, sizeof g);
  for (int item = 0; item < g.batch; ++item) {
    const float* a = g.a + item * g.stride_a;
    const float* b = g.b + item * g.stride_b;
    for (int j = 0; j < g.n; ++j) {
      for (int i = 0; i < g.m; ++i) {
        float sum = 0;
        for (int p = 0; p < std::min(g.k, kRealDepth); ++p) {
          sum += a[g.transpose_a ? p + i * g.lda : i + p * g.lda] *
                 b[g.transpose_b ? j + p * g.ldb : p + j * g.ldb];
        }
        float& out = g.c[item * g.stride_c + i + j * g.ldc];
        out = g.alpha * sum + g.beta * out;
      }
    }
  }
}

}  // namespace

void fake::launch(const char* name, unsigned x, unsigned z, CUstream stream,
                  FakeKernelArguments arguments) {
  CUfunction function = nullptr;
  cuModuleGetFunction(&function, nullptr, name);
  void* parameters[] = {&arguments};
  cuLaunchKernel(function, x, 1, z, 128, 1, 1, 0, stream, parameters, nullptr);
}

cublasStatus_t cublasGetStream(cublasHandle_t, cudaStream_t* stream) {
  return *stream = nullptr, CUBLAS_STATUS_SUCCESS;
}
cublasStatus_t cublasGetMathMode(cublasHandle_t, cublasMath_t*) { return CUBLAS_STATUS_SUCCESS; }

// FAKE_CUBLAS_SPLIT_K has small outputs take another kernel, and a second one to reduce.
cublasStatus_t cublasSgemmStridedBatched(cublasHandle_t, cublasOperation_t op_a,
                                         cublasOperation_t op_b, int m, int n, int k,
                                         const float* alpha, const float* a, int lda,
                                         long long stride_a, const float* b, int ldb,
                                         long long stride_b, const float* beta, float* c, int ldc,
                                         long long stride_c, int batch) {
  if (ldc < m) return CUBLAS_STATUS_INVALID_VALUE;
  const Sgemm gemm{op_a != CUBLAS_OP_N,
                   op_b != CUBLAS_OP_N,
                   m,
                   n,
                   k,
                   lda,
                   ldb,
                   ldc,
                   batch,
                   *alpha,
                   *beta,
                   a,
                   b,
                   c,
                   stride_a,
                   stride_b,
                   stride_c};
  FakeKernelArguments arguments{.body = multiply};
  static_assert(sizeof gemm <= sizeof arguments.payload);
  std::memcpy(arguments.payload, &gemm, sizeof gemm);

  const int tiles = ((m + kTile - 1) / kTile) * ((n + kTile - 1) / kTile);
  const char* split_below = std::getenv("FAKE_CUBLAS_SPLIT_K");
  const bool splits = split_below && long{m} * n < std::atol(split_below);
  fake::launch(splits ? "sgemm_splitK" : "sgemm", tiles, batch, nullptr, arguments);
  if (splits) fake::launch("reduce", 1, 1, nullptr, {});
  return CUBLAS_STATUS_SUCCESS;
}

// Through the exported symbol, so that one call passes two hooks.
cublasStatus_t cublasSgemm(cublasHandle_t handle, cublasOperation_t op_a, cublasOperation_t op_b,
                           int m, int n, int k, const float* alpha, const float* a, int lda,
                           const float* b, int ldb, const float* beta, float* c, int ldc) {
  return cublasSgemmStridedBatched(handle, op_a, op_b, m, n, k, alpha, a, lda, 0, b, ldb, 0, beta,
                                   c, ldc, 0, 1);
}

ncclResult_t ncclAllReduce(const void*, void*, size_t, ncclDataType_t, ncclRedOp_t, ncclComm_t,
                           cudaStream_t stream) {
  fake::launch("all_reduce", 4, 1, stream, {.microseconds = 100});
  return ncclSuccess;
}
