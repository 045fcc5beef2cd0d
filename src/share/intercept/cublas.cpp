// cuBLAS's matrix products.

#include <cublas_v2.h>

#include <unordered_map>

#include "share/intercept/hook.h"
#include "share/intercept/matmul.h"

namespace sluice::share {
namespace {

using Op = cublasOperation_t;
using Stride = long long;

// The arguments that all of the family share.
struct Gemm {
  cublasHandle_t handle;
  int m, n, k, batch;
  const void* alpha;
  const void* beta;
  const void* a_data;
  Storage a;
  const void* b_data;
  Storage b;
  void* c_data;
  Storage c;
  cublasComputeType_t compute;
  bool has_pointer_arrays = false;

  Product product() const {
    Product product{
        m, n, k, batch, a.operand(a_data), b.operand(b_data), c.operand(c_data), c.operand(c_data)};
    if (has_pointer_arrays) {
      product.rows_may_be_cut = product.columns_may_be_cut = false;
      for (Operand* array : {&product.a, &product.b, &product.c, &product.d}) {
        array->batch_step = sizeof(void*);
      }
    }
    return product;
  }
};

Storage stored(cudaDataType type, Op op, int leading_dimension, Stride stride = 0) {
  return {type, op != CUBLAS_OP_N, leading_dimension, stride};
}

// The workspace that the program has given each handle, which cuBLAS has no function to tell.
class Workspaces {
 public:
  using Workspace = std::pair<void*, size_t>;

  void set(cublasHandle_t handle, Workspace workspace) {
    const std::lock_guard lock(mutex_);
    table_[handle] = workspace;
  }
  Workspace of(cublasHandle_t handle) {
    const std::lock_guard lock(mutex_);
    return table_[handle];
  }

 private:
  std::mutex mutex_;
  std::unordered_map<cublasHandle_t, Workspace> table_;
};

Workspaces& workspaces() {
  static auto* const instance = new Workspaces;
  return *instance;
}

// Setting a handle's stream, or destroying it, takes its workspace away.
constexpr auto change_workspace = [](auto next, cublasHandle_t handle, auto... args) {
  const cublasStatus_t status = next(handle, args...);
  Workspaces::Workspace workspace;
  if constexpr (sizeof...(args) == 2) {
    if (status == CUBLAS_STATUS_SUCCESS) workspace = {args...};
  }
  attempt([&](Process& process) {
    if (process.may_slice()) workspaces().set(handle, workspace);
  });
  return status;
};

// The same product as a cuBLASLt call, which can be told its algorithm.
// A cuBLAS handle is also a cuBLASLt one.
class AsMatmul {
 public:
  AsMatmul(void* library, const Gemm& gemm, cudaStream_t stream, cublasMath_t math)
      : matmul_{library,   reinterpret_cast<cublasLtHandle_t>(gemm.handle),
                nullptr,   gemm.alpha,
                gemm.beta, gemm.a,
                gemm.b,    gemm.c,
                gemm.c,    nullptr,
                0,         stream} {
    std::tie(matmul_.workspace, matmul_.workspace_size) = workspaces().of(gemm.handle);
    cublasComputeType_t compute = gemm.compute;
    if (compute == CUBLAS_COMPUTE_32F && gemm.a.type == CUDA_R_32F &&
        (math & 0xf) == CUBLAS_TF32_TENSOR_OP_MATH) {
      compute = CUBLAS_COMPUTE_32F_FAST_TF32;
    }
    SLUICE_SIBLING(library, cublasLtMatmulDescCreate)(&matmul_.operation, compute,
                                                      scale_type(compute));
    cublasPointerMode_t scalars = CUBLAS_POINTER_MODE_HOST;
    SLUICE_SIBLING(library, cublasGetPointerMode)(gemm.handle, &scalars);
    set(CUBLASLT_MATMUL_DESC_POINTER_MODE, scalars);
    set(CUBLASLT_MATMUL_DESC_TRANSA, gemm.a.is_transposed ? CUBLAS_OP_T : CUBLAS_OP_N);
    set(CUBLASLT_MATMUL_DESC_TRANSB, gemm.b.is_transposed ? CUBLAS_OP_T : CUBLAS_OP_N);
  }
  AsMatmul(const AsMatmul&) = delete;
  ~AsMatmul() { SLUICE_SIBLING(matmul_.library, cublasLtMatmulDescDestroy)(matmul_.operation); }

  const Matmul* operator->() const { return &matmul_; }

 private:
  static cudaDataType scale_type(cublasComputeType_t compute) {
    switch (compute) {
      case CUBLAS_COMPUTE_16F:
      case CUBLAS_COMPUTE_16F_PEDANTIC: return CUDA_R_16F;
      case CUBLAS_COMPUTE_64F:
      case CUBLAS_COMPUTE_64F_PEDANTIC: return CUDA_R_64F;
      case CUBLAS_COMPUTE_32I:
      case CUBLAS_COMPUTE_32I_PEDANTIC: return CUDA_R_32I;
      default: return CUDA_R_32F;
    }
  }

  void set(cublasLtMatmulDescAttributes_t attribute, int32_t value) const {
    SLUICE_SIBLING(matmul_.library, cublasLtMatmulDescSetAttribute)
    (matmul_.operation, attribute, &value, sizeof value);
  }

  Matmul matmul_;
};

// `run` calls the real function with a product's sizes and addresses.
template <class Function, class Run>
cublasStatus_t schedule_gemm(const Next<Function>& next, const Gemm& gemm, Run run) {
  const Product product = gemm.product();
  cudaStream_t stream = nullptr;
  cublasMath_t math = CUBLAS_DEFAULT_MATH;
  if (!may_slice(product) || SLUICE_SIBLING(next.library, cublasGetStream)(gemm.handle, &stream) ||
      SLUICE_SIBLING(next.library, cublasGetMathMode)(gemm.handle, &math)) {
    const LibraryCall call({next.name, Kind::kLibraryCall, product.cost()});
    return run(product);
  }

  const uint64_t variant =
      mix(mix(mix(gemm.compute, gemm.a.type), math), workspaces().of(gemm.handle).second);
  ProductCall call{next.name, product, stream, variant, run};
  if (!gemm.has_pointer_arrays && SLUICE_SIBLING(next.library, cublasLtMatmul)) {
    const auto as_matmul = [&] { return AsMatmul(next.library, gemm, stream, math); };
    call.algorithms = [&, as_matmul] { return as_matmul()->algorithms(product); };
    call.run_pinned = [as_matmul](const Product& piece, const Algorithm& algorithm) {
      return as_matmul()->run(piece, algorithm);
    };
  }
  return static_cast<cublasStatus_t>(run_product(call));
}

template <class Pointer>
Pointer address(const Operand& operand) {
  return static_cast<Pointer>(const_cast<void*>(operand.data));
}

template <class Scalar>
constexpr cudaDataType kTypeOf = std::is_same_v<Scalar, float> ? CUDA_R_32F : CUDA_R_16F;
template <class Scalar>
constexpr auto kComputeOf = std::is_same_v<Scalar, float> ? CUBLAS_COMPUTE_32F : CUBLAS_COMPUTE_16F;

// With a batch count, the operands are arrays of pointers.
constexpr auto typed_gemm = []<class T, class In, class Out>(
                                auto next, cublasHandle_t handle, Op op_a, Op op_b, int m, int n,
                                int k, const T* alpha, In a, int lda, In b, int ldb, const T* beta,
                                Out c, int ldc, auto... batch) {
  const Gemm gemm{handle,
                  m,
                  n,
                  k,
                  (1 * ... * batch),
                  alpha,
                  beta,
                  a,
                  stored(kTypeOf<T>, op_a, lda),
                  b,
                  stored(kTypeOf<T>, op_b, ldb),
                  const_cast<void*>(static_cast<const void*>(c)),
                  stored(kTypeOf<T>, CUBLAS_OP_N, ldc),
                  kComputeOf<T>,
                  sizeof...(batch) > 0};
  return schedule_gemm(next, gemm, [&](const Product& p) {
    return next(handle, op_a, op_b, p.m, p.n, k, alpha, address<In>(p.a), lda, address<In>(p.b),
                ldb, beta, address<Out>(p.d), ldc, static_cast<decltype(batch)>(p.batch)...);
  });
};

constexpr auto typed_strided_gemm = []<class T>(auto next, cublasHandle_t handle, Op op_a, Op op_b,
                                                int m, int n, int k, const T* alpha, const T* a,
                                                int lda, Stride stride_a, const T* b, int ldb,
                                                Stride stride_b, const T* beta, T* c, int ldc,
                                                Stride stride_c, int batch) {
  const Gemm gemm{handle,
                  m,
                  n,
                  k,
                  batch,
                  alpha,
                  beta,
                  a,
                  stored(kTypeOf<T>, op_a, lda, stride_a),
                  b,
                  stored(kTypeOf<T>, op_b, ldb, stride_b),
                  c,
                  stored(kTypeOf<T>, CUBLAS_OP_N, ldc, stride_c),
                  kComputeOf<T>};
  return schedule_gemm(next, gemm, [&](const Product& p) {
    return next(handle, op_a, op_b, p.m, p.n, k, alpha, address<T*>(p.a), lda, stride_a,
                address<T*>(p.b), ldb, stride_b, beta, address<T*>(p.d), ldc, stride_c, p.batch);
  });
};

cublasComputeType_t compute_of() { return CUBLAS_COMPUTE_32F; }
cublasComputeType_t compute_of(cublasComputeType_t compute, cublasGemmAlgo_t) { return compute; }

constexpr auto mixed_gemm = [](auto next, cublasHandle_t handle, Op op_a, Op op_b, int m, int n,
                               int k, auto alpha, const void* a, cudaDataType a_type, int lda,
                               const void* b, cudaDataType b_type, int ldb, auto beta, void* c,
                               cudaDataType c_type, int ldc, auto... method) {
  const Gemm gemm{handle,
                  m,
                  n,
                  k,
                  1,
                  alpha,
                  beta,
                  a,
                  stored(a_type, op_a, lda),
                  b,
                  stored(b_type, op_b, ldb),
                  c,
                  stored(c_type, CUBLAS_OP_N, ldc),
                  compute_of(method...)};
  return schedule_gemm(next, gemm, [&](const Product& p) {
    return next(handle, op_a, op_b, p.m, p.n, k, alpha, p.a.data, a_type, lda, p.b.data, b_type,
                ldb, beta, address<void*>(p.d), c_type, ldc, method...);
  });
};

constexpr auto mixed_strided_gemm =
    [](auto next, cublasHandle_t handle, Op op_a, Op op_b, int m, int n, int k, const void* alpha,
       const void* a, cudaDataType a_type, int lda, Stride stride_a, const void* b,
       cudaDataType b_type, int ldb, Stride stride_b, const void* beta, void* c,
       cudaDataType c_type, int ldc, Stride stride_c, int batch, cublasComputeType_t compute,
       cublasGemmAlgo_t algorithm) {
      const Gemm gemm{handle,
                      m,
                      n,
                      k,
                      batch,
                      alpha,
                      beta,
                      a,
                      stored(a_type, op_a, lda, stride_a),
                      b,
                      stored(b_type, op_b, ldb, stride_b),
                      c,
                      stored(c_type, CUBLAS_OP_N, ldc, stride_c),
                      compute};
      return schedule_gemm(next, gemm, [&](const Product& p) {
        return next(handle, op_a, op_b, p.m, p.n, k, alpha, p.a.data, a_type, lda, stride_a,
                    p.b.data, b_type, ldb, stride_b, beta, address<void*>(p.d), c_type, ldc,
                    stride_c, p.batch, compute, algorithm);
      });
    };

// The header overloads these two for C++.
using GemmEx = cublasStatus_t(cublasHandle_t, Op, Op, int, int, int, const void*, const void*,
                              cudaDataType, int, const void*, cudaDataType, int, const void*, void*,
                              cudaDataType, int, cublasComputeType_t, cublasGemmAlgo_t);
using GemmStridedBatchedEx = cublasStatus_t(cublasHandle_t, Op, Op, int, int, int, const void*,
                                            const void*, cudaDataType, int, Stride, const void*,
                                            cudaDataType, int, Stride, const void*, void*,
                                            cudaDataType, int, Stride, int, cublasComputeType_t,
                                            cublasGemmAlgo_t);

}  // namespace

SLUICE_HOOK(cublasSgemm_v2, costed<typed_gemm>);
SLUICE_HOOK(cublasSgemmBatched, costed<typed_gemm>);
SLUICE_HOOK(cublasHgemm, costed<typed_gemm>);
SLUICE_HOOK(cublasSgemmStridedBatched, costed<typed_strided_gemm>);
SLUICE_HOOK(cublasHgemmStridedBatched, costed<typed_strided_gemm>);
SLUICE_HOOK(cublasSgemmEx, costed<mixed_gemm>);
SLUICE_HOOK_AS(cublasGemmEx, GemmEx, costed<mixed_gemm>);
SLUICE_HOOK_AS(cublasGemmStridedBatchedEx, GemmStridedBatchedEx, costed<mixed_strided_gemm>);

SLUICE_HOOK(cublasSetWorkspace_v2, change_workspace);
SLUICE_HOOK(cublasSetStream_v2, change_workspace);
SLUICE_HOOK(cublasDestroy_v2, change_workspace);

}  // namespace sluice::share
