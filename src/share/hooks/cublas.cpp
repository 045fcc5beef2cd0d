// cuBLAS's matmuls.

#include <cublas_v2.h>

#include "share/hooks/hook.h"
#include "share/slicing/lt_call.h"

namespace sluice::share {
namespace {

// The workspace that the program has given each handle, which cuBLAS has no function to tell.
using Workspace = std::pair<void*, size_t>;
using Workspaces = LockedMap<cublasHandle_t, Workspace>;

// Setting a handle's stream, or destroying it, takes its workspace away.
constexpr auto change_workspace = [](auto next, cublasHandle_t handle, auto... args) {
  const cublasStatus_t status = next(handle, args...);
  Workspace workspace;
  if constexpr (sizeof...(args) == 2) {
    if (status == CUBLAS_STATUS_SUCCESS) workspace = {args...};
  }
  attempt([&](Process& process) {
    if (process.may_slice()) immortal<Workspaces>().put(handle, workspace);
  });
  return status;
};

// One call of the gemm family, whichever function it came by.
struct Gemm {
  LtCall lt;  // A cuBLAS handle is also a cuBLASLt one.
  Matmul matmul;
  cublasComputeType_t compute;
  cublasGemmAlgo_t algorithm = CUBLAS_GEMM_DEFAULT;
  bool has_pointer_arrays = false;

  cublasHandle_t handle() const { return reinterpret_cast<cublasHandle_t>(lt.handle); }
};

// All of a handle's state that bears on a matmul.
struct HandleState {
  HandleState(void* library, cublasHandle_t handle) {
    const auto read = [&](auto* get, auto& value) {
      if (get) get(handle, &value);
    };
    read(SLUICE_SIBLING(library, cublasGetMathMode), math);
    read(SLUICE_SIBLING(library, cublasGetPointerMode), scalars);
    read(SLUICE_SIBLING(library, cublasGetAtomicsMode), atomics);
    read(SLUICE_SIBLING(library, cublasGetSmCountTarget), sm_count);
  }

  int arithmetic() const { return math & ~CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION; }

  cublasMath_t math = CUBLAS_DEFAULT_MATH;
  cublasPointerMode_t scalars = CUBLAS_POINTER_MODE_HOST;
  cublasAtomicsMode_t atomics = CUBLAS_ATOMICS_NOT_ALLOWED;
  int sm_count = 0;
};

cudaDataType scale_type(cublasComputeType_t compute) {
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

// Calls `use` with the same matmul as a cuBLASLt call, which can be told its algorithm.
auto as_lt_call(const Gemm& gemm, const HandleState& state, auto use) {
  LtCall lt = gemm.lt;
  const bool is_tf32 = gemm.compute == CUBLAS_COMPUTE_32F && lt.a.type == CUDA_R_32F &&
                       state.arithmetic() == CUBLAS_TF32_TENSOR_OP_MATH;
  const cublasComputeType_t compute = is_tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32 : gemm.compute;
  SLUICE_SIBLING(lt.library, cublasLtMatmulDescCreate)(&lt.operation, compute, scale_type(compute));
  const auto set = [&](cublasLtMatmulDescAttributes_t attribute, int32_t value) {
    SLUICE_SIBLING(lt.library, cublasLtMatmulDescSetAttribute)(lt.operation, attribute, &value,
                                                               sizeof value);
  };
  set(CUBLASLT_MATMUL_DESC_POINTER_MODE, state.scalars);
  set(CUBLASLT_MATMUL_DESC_SM_COUNT_TARGET, state.sm_count);
  set(CUBLASLT_MATMUL_DESC_TRANSA, lt.a.is_transposed ? CUBLAS_OP_T : CUBLAS_OP_N);
  set(CUBLASLT_MATMUL_DESC_TRANSB, lt.b.is_transposed ? CUBLAS_OP_T : CUBLAS_OP_N);
  auto result = use(lt);
  SLUICE_SIBLING(lt.library, cublasLtMatmulDescDestroy)(lt.operation);
  return result;
}

// `run` calls the real function with a piece's sizes and addresses.
int run_gemm(const char* name, Gemm& gemm, const std::function<int(const Matmul&)>& run) {
  LtCall& lt = gemm.lt;
  const Annotation whole{name, Kind::kLibraryCall, gemm.matmul.cost()};
  const bool has_stream = may_slice(gemm.matmul) &&
                          !SLUICE_SIBLING(lt.library, cublasGetStream)(gemm.handle(), &lt.stream);
  if (const SliceRequest request = has_stream ? slices_wanted(lt.stream, &whole) : SliceRequest()) {
    const HandleState state(lt.library, gemm.handle());
    std::tie(lt.workspace, lt.workspace_size) = immortal<Workspaces>().find(gemm.handle());
    MatmulCall call{.name = name, .matmul = gemm.matmul, .run = run};
    append_bytes(call.settings, state, gemm.compute, gemm.algorithm, lt.a.type, lt.b.type,
                 lt.c.type, lt.workspace_size);
    if (!gemm.has_pointer_arrays && SLUICE_SIBLING(lt.library, cublasLtMatmul)) {
      call.algorithms = [&] {
        return as_lt_call(gemm, state,
                          [&](const LtCall& one) { return one.algorithms(gemm.matmul); });
      };
      call.run_pinned = [&](const Matmul& piece, const Algorithm& algorithm) {
        return as_lt_call(gemm, state,
                          [&](const LtCall& one) { return one.run(piece, algorithm); });
      };
    }
    if (is_plain_arithmetic(gemm.compute) && state.arithmetic() <= CUBLAS_TF32_TENSOR_OP_MATH) {
      return run_in_slices(call, request);
    }
  }
  const LibraryCall call(whole);
  return run(gemm.matmul);
}

enum class Batch { kNone, kStrided, kPointers };

// The family's arguments all follow one pattern, in which the parts in brackets may be missing:
//   handle, op(A), op(B), m, n, k, alpha, A, B, beta, C, [batch], [compute type, algorithm]
// and each matrix is: address, [type], leading dimension, [batch stride].
template <Batch kBatch>
constexpr auto gemm = [](auto next, auto... args) {
  using Arguments = std::tuple<decltype(args)...>;
  using Scalar = std::remove_cvref_t<std::remove_pointer_t<std::tuple_element_t<6, Arguments>>>;
  constexpr bool kHasTypes = std::is_same_v<std::tuple_element_t<8, Arguments>, cudaDataType>;
  constexpr size_t kWidth = 2 + kHasTypes + (kBatch == Batch::kStrided);
  constexpr size_t kA = 7, kB = kA + kWidth, kC = kB + kWidth + 1, kCount = kC + kWidth;
  constexpr bool kIsSingle = std::is_same_v<Scalar, float>,
                 kIsDouble = std::is_same_v<Scalar, double>;

  const Arguments given(args...);
  const auto storage = [&]<size_t kAt>(std::integral_constant<size_t, kAt>, cublasOperation_t op) {
    Storage stored{kIsSingle   ? CUDA_R_32F
                   : kIsDouble ? CUDA_R_64F
                               : CUDA_R_16F,
                   op != CUBLAS_OP_N, get<kAt + 1 + kHasTypes>(given)};
    if constexpr (kHasTypes) stored.type = get<kAt + 1>(given);
    if constexpr (kBatch == Batch::kStrided) stored.batch_stride = get<kAt + kWidth - 1>(given);
    return stored;
  };
  const Storage a = storage(std::integral_constant<size_t, kA>(), get<1>(given));
  const Storage b = storage(std::integral_constant<size_t, kB>(), get<2>(given));
  const Storage c = storage(std::integral_constant<size_t, kC>(), CUBLAS_OP_N);
  const Operand output = c.operand(get<kC>(given));
  Gemm call{{next.library, reinterpret_cast<cublasLtHandle_t>(get<0>(given)), nullptr,
             get<6>(given), get<kC - 1>(given), a, b, c, c},
            {get<3>(given), get<4>(given), get<5>(given), 1, a.operand(get<kA>(given)),
             b.operand(get<kB>(given)), output, output},
            kIsSingle   ? CUBLAS_COMPUTE_32F
            : kIsDouble ? CUBLAS_COMPUTE_64F
                        : CUBLAS_COMPUTE_16F};
  if constexpr (kBatch != Batch::kNone) call.matmul.batch = get<kCount>(given);
  if constexpr (std::is_void_v<Scalar>) {
    call.compute = get<cublasComputeType_t>(given);
    call.algorithm = get<cublasGemmAlgo_t>(given);
  }
  if constexpr (kBatch == Batch::kPointers) {
    Matmul& matmul = call.matmul;
    call.has_pointer_arrays = true;
    matmul.rows_may_be_cut = matmul.columns_may_be_cut = false;
    matmul.a.batch_step = matmul.b.batch_step = matmul.c.batch_step = matmul.d.batch_step =
        sizeof(void*);
  }

  const auto run = [&](const Matmul& piece) -> int {
    const auto point = []<class Pointer>(Pointer& argument, const Operand& operand) {
      argument = static_cast<Pointer>(const_cast<void*>(operand.data));
    };
    Arguments changed = given;
    get<3>(changed) = piece.m;
    get<4>(changed) = piece.n;
    if constexpr (kBatch != Batch::kNone) get<kCount>(changed) = piece.batch;
    point(get<kA>(changed), piece.a);
    point(get<kB>(changed), piece.b);
    point(get<kC>(changed), piece.d);
    return std::apply(next, changed);
  };
  return static_cast<cublasStatus_t>(run_gemm(next.name, call, std::cref(run)));
};

constexpr auto& plain_gemm = costed<gemm<Batch::kNone>>;
constexpr auto& strided_gemm = costed<gemm<Batch::kStrided>>;
constexpr auto& batched_gemm = costed<gemm<Batch::kPointers>>;

// The header overloads these for C++, with a data type in place of the compute type.
template <class... Args>
using WithComputeType = cublasStatus_t(cublasHandle_t, cublasOperation_t, cublasOperation_t, int,
                                       int, int, const void*, Args..., cublasComputeType_t,
                                       cublasGemmAlgo_t);
using In = const void*;
using Type = cudaDataType;
using Stride = long long;
using GemmEx = WithComputeType<In, Type, int, In, Type, int, In, void*, Type, int>;
using GemmBatchedEx =
    WithComputeType<const In*, Type, int, const In*, Type, int, In, void* const*, Type, int, int>;
using GemmStridedBatchedEx = WithComputeType<In, Type, int, Stride, In, Type, int, Stride, In,
                                             void*, Type, int, Stride, int>;

}  // namespace

SLUICE_HOOK(cublasHgemm, plain_gemm);
SLUICE_HOOK(cublasSgemm_v2, plain_gemm);
SLUICE_HOOK(cublasDgemm_v2, plain_gemm);
SLUICE_HOOK(cublasSgemmEx, plain_gemm);
SLUICE_HOOK_AS(cublasGemmEx, GemmEx, plain_gemm);
SLUICE_HOOK(cublasHgemmStridedBatched, strided_gemm);
SLUICE_HOOK(cublasSgemmStridedBatched, strided_gemm);
SLUICE_HOOK(cublasDgemmStridedBatched, strided_gemm);
SLUICE_HOOK_AS(cublasGemmStridedBatchedEx, GemmStridedBatchedEx, strided_gemm);
SLUICE_HOOK(cublasSgemmBatched, batched_gemm);
SLUICE_HOOK_AS(cublasGemmBatchedEx, GemmBatchedEx, batched_gemm);

SLUICE_HOOK(cublasSetWorkspace_v2, change_workspace);
SLUICE_HOOK(cublasSetStream_v2, change_workspace);
SLUICE_HOOK(cublasDestroy_v2, change_workspace);

}  // namespace sluice::share
