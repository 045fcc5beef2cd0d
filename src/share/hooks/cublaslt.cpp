// cuBLASLt.

#include "share/hooks/hook.h"
#include "share/slicing/lt_call.h"

namespace sluice::share {
namespace {

// Reads descriptors. What can't be read stays zero.
struct Attributes {
  template <class Value>
  Value of(cublasLtMatrixLayout_t layout, cublasLtMatrixLayoutAttribute_t attribute) const {
    return read<Value>(SLUICE_SIBLING(library, cublasLtMatrixLayoutGetAttribute), layout,
                       attribute);
  }
  template <class Value>
  Value of(cublasLtMatmulDesc_t operation, cublasLtMatmulDescAttributes_t attribute) const {
    return read<Value>(SLUICE_SIBLING(library, cublasLtMatmulDescGetAttribute), operation,
                       attribute);
  }
  cudaDataType type(cublasLtMatrixLayout_t layout) const {
    return of<cudaDataType>(layout, CUBLASLT_MATRIX_LAYOUT_TYPE);
  }
  int32_t batch(cublasLtMatrixLayout_t layout) const {
    return of<int32_t>(layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT);
  }
  Storage storage(cublasLtMatrixLayout_t layout, bool is_transposed) const {
    return {type(layout), is_transposed, of<int64_t>(layout, CUBLASLT_MATRIX_LAYOUT_LD),
            of<int64_t>(layout, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET),
            of<int32_t>(layout, CUBLASLT_MATRIX_LAYOUT_ORDER)};
  }

  template <class Value>
  static Value read(auto get, auto descriptor, auto attribute) {
    auto value = static_cast<Value>(0);
    size_t written = 0;
    get(descriptor, attribute, &value, sizeof value, &written);
    return value;
  }

  void* library;
};

// Other epilogues reduce across the output, or write a second one.
bool is_element_wise(uint32_t epilogue) {
  const uint32_t activation = epilogue & ~uint32_t{CUBLASLT_EPILOGUE_BIAS};
  return activation == 0 || activation == CUBLASLT_EPILOGUE_DEFAULT ||
         activation == CUBLASLT_EPILOGUE_RELU || activation == CUBLASLT_EPILOGUE_GELU;
}

// Rules out the axes along which the descriptor holds something that would have to move, and says
// whether the values of the safe attributes are safe too.
bool restrict_cuts(const LtCall& lt, Matmul& matmul) {
  const Attributes read{lt.library};
  const auto epilogue = read.of<uint32_t>(lt.operation, CUBLASLT_MATMUL_DESC_EPILOGUE);
  const bool has_bias = epilogue & CUBLASLT_EPILOGUE_BIAS;
  matmul.rows_may_be_cut = !has_bias;
  matmul.batch_may_be_cut = !read.of<int64_t>(lt.operation, CUBLASLT_MATMUL_DESC_BIAS_BATCH_STRIDE);

  const auto is_plain = [](const Storage& storage) {
    return element_size(storage.type) > 0 &&
           (storage.order == CUBLASLT_ORDER_COL || storage.order == CUBLASLT_ORDER_ROW);
  };
  return is_plain(lt.a) && is_plain(lt.b) && is_plain(lt.c) && is_plain(lt.d) &&
         is_element_wise(epilogue) && (!has_bias || lt.d.order == CUBLASLT_ORDER_COL) &&
         is_plain_arithmetic(
             read.of<cublasComputeType_t>(lt.operation, CUBLASLT_MATMUL_DESC_COMPUTE_TYPE)) &&
         read.of<uint32_t>(lt.operation, CUBLASLT_MATMUL_DESC_POINTER_MODE) <=
             CUBLASLT_POINTER_MODE_DEVICE;
}

constexpr auto lt_matmul = [](auto next, cublasLtHandle_t handle, cublasLtMatmulDesc_t operation,
                              const void* alpha, const void* a, cublasLtMatrixLayout_t a_layout,
                              const void* b, cublasLtMatrixLayout_t b_layout, const void* beta,
                              const void* c, cublasLtMatrixLayout_t c_layout, void* d,
                              cublasLtMatrixLayout_t d_layout,
                              const cublasLtMatmulAlgo_t* algorithm, void* workspace,
                              size_t workspace_size, cudaStream_t stream) {
  const auto run_as_given = [&] {
    return next(handle, operation, alpha, a, a_layout, b, b_layout, beta, c, c_layout, d, d_layout,
                algorithm, workspace, workspace_size, stream);
  };
  const std::array layouts{a_layout, b_layout, c_layout, d_layout};
  if (!operation || std::ranges::count(layouts, nullptr)) return run_as_given();

  const Attributes read{next.library};
  const bool a_is_transposed = read.of<int32_t>(operation, CUBLASLT_MATMUL_DESC_TRANSA);
  const auto depth = a_is_transposed ? CUBLASLT_MATRIX_LAYOUT_ROWS : CUBLASLT_MATRIX_LAYOUT_COLS;
  Matmul matmul{.m = read.of<int64_t>(d_layout, CUBLASLT_MATRIX_LAYOUT_ROWS),
                .n = read.of<int64_t>(d_layout, CUBLASLT_MATRIX_LAYOUT_COLS),
                .k = read.of<int64_t>(a_layout, depth),
                .batch = read.batch(d_layout),
                .a = {.element_size = element_size(read.type(a_layout))},
                .b = {.element_size = element_size(read.type(b_layout))},
                .d = {.element_size = element_size(read.type(d_layout))}};
  const Annotation whole{next.name, Kind::kLibraryCall, matmul.cost()};
  const auto run_whole = [&] {
    const LibraryCall call(whole);
    return run_as_given();
  };
  const SliceRequest request = may_slice(matmul) ? slices_wanted(stream, &whole) : SliceRequest();
  if (!request) return run_whole();

  const bool b_is_transposed = read.of<int32_t>(operation, CUBLASLT_MATMUL_DESC_TRANSB);
  const LtCall lt{next.library,
                  handle,
                  operation,
                  alpha,
                  beta,
                  read.storage(a_layout, a_is_transposed),
                  read.storage(b_layout, b_is_transposed),
                  read.storage(c_layout, false),
                  read.storage(d_layout, false),
                  workspace,
                  workspace_size,
                  stream};
  const auto settings = vetted_attributes(next.library, operation, layouts);
  const auto has_the_batch = [&](auto layout) { return read.batch(layout) == matmul.batch; };
  if (!settings || !restrict_cuts(lt, matmul) || !std::ranges::all_of(layouts, has_the_batch))
    return run_whole();
  matmul.a = lt.a.operand(a);
  matmul.b = lt.b.operand(b);
  matmul.c = lt.c.operand(c);
  matmul.d = lt.d.operand(d);

  MatmulCall call{next.name, matmul, *settings};
  append_bytes(call.settings, workspace_size, algorithm ? *algorithm : cublasLtMatmulAlgo_t());
  call.run = [&](const Matmul& piece) -> int {
    const bool is_whole = piece.m == matmul.m && piece.n == matmul.n && piece.batch == matmul.batch;
    return is_whole ? run_as_given() : lt.run(piece, algorithm);
  };
  if (!algorithm) {
    call.algorithms = [&] { return lt.algorithms(matmul); };
    call.run_pinned = [&](const Matmul& piece, const Algorithm& pinned) {
      return lt.run(piece, pinned);
    };
  }
  return static_cast<cublasStatus_t>(run_in_slices(call, request));
};

}  // namespace

SLUICE_HOOK(cublasLtMatmul, costed<lt_matmul>);

}  // namespace sluice::share
