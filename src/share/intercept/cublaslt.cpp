// cuBLASLt.

#include <bit>

#include "share/intercept/hook.h"
#include "share/intercept/matmul.h"

namespace sluice::share {
namespace {

// Reads descriptors. What can't be read stays zero, which is each attribute's default.
class Attributes {
 public:
  explicit Attributes(void* library) : library_(library) {}

  template <class Value>
  Value of(cublasLtMatrixLayout_t layout, cublasLtMatrixLayoutAttribute_t attribute) const {
    return read<Value>(SLUICE_SIBLING(library_, cublasLtMatrixLayoutGetAttribute), layout,
                       attribute);
  }
  template <class Value>
  Value of(cublasLtMatmulDesc_t operation, cublasLtMatmulDescAttributes_t attribute) const {
    return read<Value>(SLUICE_SIBLING(library_, cublasLtMatmulDescGetAttribute), operation,
                       attribute);
  }

  cudaDataType type(cublasLtMatrixLayout_t layout) const {
    return static_cast<cudaDataType>(of<uint32_t>(layout, CUBLASLT_MATRIX_LAYOUT_TYPE));
  }

  Storage storage(cublasLtMatrixLayout_t layout, bool is_transposed) const {
    return {type(layout), is_transposed, of<int64_t>(layout, CUBLASLT_MATRIX_LAYOUT_LD),
            of<int64_t>(layout, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET),
            of<int32_t>(layout, CUBLASLT_MATRIX_LAYOUT_ORDER)};
  }

 private:
  template <class Value>
  static Value read(auto get, auto descriptor, auto attribute) {
    Value value{};
    size_t written = 0;
    get(descriptor, attribute, &value, sizeof value, &written);
    return value;
  }

  void* library_;
};

// Other epilogues reduce across the output, or write a second one.
bool is_element_wise(uint32_t epilogue) {
  const uint32_t activation = epilogue & ~uint32_t{CUBLASLT_EPILOGUE_BIAS};
  return activation == 0 || activation == CUBLASLT_EPILOGUE_DEFAULT ||
         activation == CUBLASLT_EPILOGUE_RELU || activation == CUBLASLT_EPILOGUE_GELU;
}

// Rules out the axes along which the descriptor holds something that would have to move.
void restrict_cuts(const Attributes& read, const Matmul& matmul, cublasLtMatrixLayout_t output,
                   Product& product) {
  const auto epilogue = read.of<uint32_t>(matmul.operation, CUBLASLT_MATMUL_DESC_EPILOGUE);
  const auto scalars = read.of<int32_t>(matmul.operation, CUBLASLT_MATMUL_DESC_POINTER_MODE);
  bool is_plain = is_element_wise(epilogue) && scalars <= CUBLASLT_POINTER_MODE_DEVICE &&
                  !read.of<void*>(matmul.operation, CUBLASLT_MATMUL_DESC_AMAX_D_POINTER) &&
                  !read.of<int32_t>(matmul.operation, CUBLASLT_MATMUL_DESC_TRANSC) &&
                  !read.of<uint32_t>(output, CUBLASLT_MATRIX_LAYOUT_BATCH_MODE) &&
                  product.c.element_size > 0;
  for (const Storage& storage : {matmul.a, matmul.b, matmul.c, matmul.d}) {
    is_plain &= storage.order == CUBLASLT_ORDER_COL || storage.order == CUBLASLT_ORDER_ROW;
  }
  const bool has_bias = epilogue & CUBLASLT_EPILOGUE_BIAS;
  if (has_bias && matmul.d.order != CUBLASLT_ORDER_COL) is_plain = false;

  product.rows_may_be_cut = is_plain && !has_bias;
  product.columns_may_be_cut = is_plain;
  product.batch_may_be_cut =
      is_plain && !read.of<int64_t>(matmul.operation, CUBLASLT_MATMUL_DESC_BIAS_BATCH_STRIDE);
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
  if (!operation || !a_layout || !b_layout || !c_layout || !d_layout) return run_as_given();

  const Attributes read(next.library);
  const bool a_is_transposed = read.of<int32_t>(operation, CUBLASLT_MATMUL_DESC_TRANSA);
  const auto depth = a_is_transposed ? CUBLASLT_MATRIX_LAYOUT_ROWS : CUBLASLT_MATRIX_LAYOUT_COLS;
  Product product{.m = read.of<int64_t>(d_layout, CUBLASLT_MATRIX_LAYOUT_ROWS),
                  .n = read.of<int64_t>(d_layout, CUBLASLT_MATRIX_LAYOUT_COLS),
                  .k = read.of<int64_t>(a_layout, depth),
                  .batch = read.of<int32_t>(d_layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT),
                  .a = {.element_size = element_size(read.type(a_layout))},
                  .b = {.element_size = element_size(read.type(b_layout))},
                  .d = {.element_size = element_size(read.type(d_layout))}};
  if (!may_slice(product)) {
    const LibraryCall call({next.name, Kind::kLibraryCall, product.cost()});
    return run_as_given();
  }

  const Matmul matmul{
      next.library,
      handle,
      operation,
      alpha,
      beta,
      read.storage(a_layout, a_is_transposed),
      read.storage(b_layout, read.of<int32_t>(operation, CUBLASLT_MATMUL_DESC_TRANSB)),
      read.storage(c_layout, false),
      read.storage(d_layout, false),
      workspace,
      workspace_size,
      stream};
  product.a = matmul.a.operand(a);
  product.b = matmul.b.operand(b);
  product.c = matmul.c.operand(c);
  product.d = matmul.d.operand(d);
  restrict_cuts(read, matmul, d_layout, product);
  uint64_t variant =
      mix(read.of<uint32_t>(operation, CUBLASLT_MATMUL_DESC_EPILOGUE), workspace_size);
  if (algorithm) {
    for (const uint64_t word : algorithm->data) variant = mix(variant, word);
  }
  ProductCall call{next.name, product, stream, variant, [&](const Product& piece) -> int {
                     const bool is_whole = piece.m == product.m && piece.n == product.n &&
                                           piece.batch == product.batch;
                     return is_whole ? run_as_given() : matmul.run(piece, algorithm);
                   }};
  if (!algorithm) {
    call.algorithms = [&] { return matmul.algorithms(product); };
    call.run_pinned = [&](const Product& piece, const Algorithm& pinned) {
      return matmul.run(piece, pinned);
    };
  }
  return static_cast<cublasStatus_t>(run_product(call));
};

}  // namespace

SLUICE_HOOK(cublasLtMatmul, costed<lt_matmul>);

}  // namespace sluice::share
