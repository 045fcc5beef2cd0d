// Just enough of cuBLAS and cuBLASLt to launch kernels through the driver, as the real ones do.

#include <cublasLt.h>
#include <cublas_v2.h>

#include <bit>
#include <cstring>
#include <map>

#include "fake.h"

namespace {

constexpr int kTile = 128;
// Callers give a deep K to make a product long; only this much of it is really summed.
constexpr int kRealDepth = 4;

thread_local CUstream blas_stream = nullptr;

struct Sgemm {
  bool transpose_a, transpose_b;
  int m, n, k, lda, ldb, ldc, batch;
  float alpha, beta;
  const float* a;
  const float* b;
  float* c;
  long long stride_a, stride_b, stride_c;
  const float* bias;
  long long stride_bias;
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
        out = g.alpha * sum + g.beta * out + (g.bias ? g.bias[item * g.stride_bias + i] : 0);
      }
    }
  }
}

// FAKE_CUBLAS_SPLIT_K has small outputs take another kernel, and a second one to reduce. During a
// capture their workspace comes from the stream.
cublasStatus_t launch(const Sgemm& gemm, CUstream stream) {
  FakeKernelArguments arguments{.body = multiply};
  static_assert(sizeof gemm <= sizeof arguments.payload);
  std::memcpy(arguments.payload, &gemm, sizeof gemm);
  const int tiles = ((gemm.m + kTile - 1) / kTile) * ((gemm.n + kTile - 1) / kTile);
  const char* split_below = std::getenv("FAKE_CUBLAS_SPLIT_K");
  if (!split_below || long{gemm.m} * gemm.n >= std::atol(split_below)) {
    return fake::launch("sgemm", tiles, gemm.batch, stream, arguments), CUBLAS_STATUS_SUCCESS;
  }
  CUstreamCaptureStatus capture{};
  CUdeviceptr workspace = 0;
  cuStreamIsCapturing(stream, &capture);
  if (capture) cuMemAllocAsync(&workspace, 1 << 20, stream);
  fake::launch("sgemm_splitK", tiles, gemm.batch, stream, arguments);
  fake::launch("reduce", 1, 1, stream, {});
  if (capture) cuMemFreeAsync(workspace, stream);
  return CUBLAS_STATUS_SUCCESS;
}

// A descriptor of cuBLASLt's: the size and value of each attribute that it has.
using Attributes = std::map<int, std::pair<size_t, int64_t>>;

Attributes& attributes(void* descriptor) { return *static_cast<Attributes*>(descriptor); }
int64_t value_of(void* descriptor, int attribute) {
  return attributes(descriptor).at(attribute).second;
}

// Sluice also asks for numbers that the enum can't hold.
int number_of(const auto& name) {
  int number = 0;
  std::memcpy(&number, &name, sizeof number);
  return number;
}

cublasStatus_t get(void* descriptor, int attribute, void* value, size_t room, size_t* size) {
  const auto found = attributes(descriptor).find(attribute);
  if (found == attributes(descriptor).end() || (room && room != found->second.first))
    return CUBLAS_STATUS_INVALID_VALUE;
  if (room) std::memcpy(value, &found->second.second, room);
  return *size = found->second.first, CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t set(void* descriptor, int attribute, const void* value, size_t size) {
  return std::memcpy(&attributes(descriptor).at(attribute).second, value, size),
         CUBLAS_STATUS_SUCCESS;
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
  return *stream = blas_stream, CUBLAS_STATUS_SUCCESS;
}
cublasStatus_t cublasSetStream(cublasHandle_t, cudaStream_t stream) {
  return blas_stream = stream, CUBLAS_STATUS_SUCCESS;
}
cublasStatus_t cublasGetMathMode(cublasHandle_t, cublasMath_t*) { return CUBLAS_STATUS_SUCCESS; }

cublasStatus_t cublasSgemmStridedBatched(cublasHandle_t, cublasOperation_t op_a,
                                         cublasOperation_t op_b, int m, int n, int k,
                                         const float* alpha, const float* a, int lda,
                                         long long stride_a, const float* b, int ldb,
                                         long long stride_b, const float* beta, float* c, int ldc,
                                         long long stride_c, int batch) {
  if (ldc < m) return CUBLAS_STATUS_INVALID_VALUE;
  return launch({op_a != CUBLAS_OP_N, op_b != CUBLAS_OP_N, m, n, k, lda, ldb, ldc, batch, *alpha,
                 *beta, a, b, c, stride_a, stride_b, stride_c},
                blas_stream);
}

// Through the exported symbol, so that one call passes two hooks.
cublasStatus_t cublasSgemm(cublasHandle_t handle, cublasOperation_t op_a, cublasOperation_t op_b,
                           int m, int n, int k, const float* alpha, const float* a, int lda,
                           const float* b, int ldb, const float* beta, float* c, int ldc) {
  return cublasSgemmStridedBatched(handle, op_a, op_b, m, n, k, alpha, a, lda, 0, b, ldb, 0, beta,
                                   c, ldc, 0, 1);
}

// Attribute 60 stands for one that a later release adds.
cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t* made, cublasComputeType_t compute,
                                        cudaDataType) {
  auto* fresh = new Attributes{{CUBLASLT_MATMUL_DESC_COMPUTE_TYPE, {4, compute}},
                               {CUBLASLT_MATMUL_DESC_EPILOGUE, {4, CUBLASLT_EPILOGUE_DEFAULT}},
                               {CUBLASLT_MATMUL_DESC_FILL_MODE, {4, CUBLAS_FILL_MODE_FULL}},
                               {60, {4, 0}}};
  for (const int narrow : {CUBLASLT_MATMUL_DESC_POINTER_MODE, CUBLASLT_MATMUL_DESC_TRANSA,
                           CUBLASLT_MATMUL_DESC_TRANSB, CUBLASLT_MATMUL_DESC_SM_COUNT_TARGET})
    (*fresh)[narrow] = {4, 0};
  for (const int wide : {CUBLASLT_MATMUL_DESC_BIAS_POINTER, CUBLASLT_MATMUL_DESC_BIAS_BATCH_STRIDE})
    (*fresh)[wide] = {8, 0};
  return *made = reinterpret_cast<cublasLtMatmulDesc_t>(fresh), CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t* made, cudaDataType type,
                                          uint64_t rows, uint64_t columns, int64_t leading) {
  auto* fresh = new Attributes{{CUBLASLT_MATRIX_LAYOUT_TYPE, {4, type}},
                               {CUBLASLT_MATRIX_LAYOUT_ORDER, {4, 0}},
                               {CUBLASLT_MATRIX_LAYOUT_ROWS, {8, rows}},
                               {CUBLASLT_MATRIX_LAYOUT_COLS, {8, columns}},
                               {CUBLASLT_MATRIX_LAYOUT_LD, {8, leading}},
                               {CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, {4, 1}},
                               {CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, {8, 0}},
                               {CUBLASLT_MATRIX_LAYOUT_PLANE_OFFSET, {8, 0}}};
  return *made = reinterpret_cast<cublasLtMatrixLayout_t>(fresh), CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t one) {
  return delete &attributes(one), CUBLAS_STATUS_SUCCESS;
}
cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t one) {
  return delete &attributes(one), CUBLAS_STATUS_SUCCESS;
}
cublasStatus_t cublasLtMatmulDescGetAttribute(cublasLtMatmulDesc_t one,
                                              cublasLtMatmulDescAttributes_t name, void* value,
                                              size_t room, size_t* size) {
  return get(one, number_of(name), value, room, size);
}
cublasStatus_t cublasLtMatrixLayoutGetAttribute(cublasLtMatrixLayout_t one,
                                                cublasLtMatrixLayoutAttribute_t name, void* value,
                                                size_t room, size_t* size) {
  return get(one, number_of(name), value, room, size);
}
cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t one,
                                              cublasLtMatmulDescAttributes_t name,
                                              const void* value, size_t size) {
  return set(one, name, value, size);
}
cublasStatus_t cublasLtMatrixLayoutSetAttribute(cublasLtMatrixLayout_t one,
                                                cublasLtMatrixLayoutAttribute_t name,
                                                const void* value, size_t size) {
  return set(one, name, value, size);
}
// It offers no choice of algorithms.
cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t*) {
  return CUBLAS_STATUS_NOT_SUPPORTED;
}

// In place, and with nothing transposed.
cublasStatus_t cublasLtMatmul(cublasLtHandle_t, cublasLtMatmulDesc_t operation, const void* alpha,
                              const void* a, cublasLtMatrixLayout_t of_a, const void* b,
                              cublasLtMatrixLayout_t of_b, const void* beta, const void*,
                              cublasLtMatrixLayout_t, void* d, cublasLtMatrixLayout_t of_d,
                              const cublasLtMatmulAlgo_t*, void*, size_t, cudaStream_t stream) {
  const auto size = [](void* layout, int attribute) {
    return static_cast<int>(value_of(layout, attribute));
  };
  const auto leading = [&](void* layout) { return size(layout, CUBLASLT_MATRIX_LAYOUT_LD); };
  const auto stride = [](void* layout) {
    return value_of(layout, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET);
  };
  const auto floats = [](const void* data) { return static_cast<const float*>(data); };
  return launch(
      {false, false, size(of_d, CUBLASLT_MATRIX_LAYOUT_ROWS),
       size(of_d, CUBLASLT_MATRIX_LAYOUT_COLS), size(of_a, CUBLASLT_MATRIX_LAYOUT_COLS),
       leading(of_a), leading(of_b), leading(of_d), size(of_d, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT),
       *floats(alpha), *floats(beta), floats(a), floats(b), static_cast<float*>(d), stride(of_a),
       stride(of_b), stride(of_d),
       reinterpret_cast<float*>(value_of(operation, CUBLASLT_MATMUL_DESC_BIAS_POINTER)),
       value_of(operation, CUBLASLT_MATMUL_DESC_BIAS_BATCH_STRIDE)},
      stream);
}
