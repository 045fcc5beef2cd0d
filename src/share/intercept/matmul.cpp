#include "share/intercept/matmul.h"

#include <bit>

#include "share/intercept/hook.h"

namespace sluice::share {
namespace {

class Layout {
 public:
  Layout(void* library, const Storage& storage, int64_t rows, int64_t columns, int64_t batch)
      : library_(library) {
    if (storage.is_transposed) std::swap(rows, columns);
    SLUICE_SIBLING(library, cublasLtMatrixLayoutCreate)
    (&handle_, storage.type, rows, columns, storage.leading_dimension);
    set(CUBLASLT_MATRIX_LAYOUT_ORDER, storage.order);
    set(CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, static_cast<int32_t>(batch));
    set(CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, storage.batch_stride);
  }
  Layout(const Layout&) = delete;
  ~Layout() { SLUICE_SIBLING(library_, cublasLtMatrixLayoutDestroy)(handle_); }

  operator cublasLtMatrixLayout_t() const { return handle_; }

 private:
  template <class Value>
  void set(cublasLtMatrixLayoutAttribute_t attribute, Value value) {
    SLUICE_SIBLING(library_, cublasLtMatrixLayoutSetAttribute)(handle_, attribute, &value,
                                                               sizeof value);
  }

  void* library_;
  cublasLtMatrixLayout_t handle_ = nullptr;
};

struct Layouts {
  Layouts(const Matmul& matmul, const Product& product)
      : a(matmul.library, matmul.a, product.m, product.k, product.batch),
        b(matmul.library, matmul.b, product.k, product.n, product.batch),
        c(matmul.library, matmul.c, product.m, product.n, product.batch),
        d(matmul.library, matmul.d, product.m, product.n, product.batch) {}

  Layout a, b, c, d;
};

// Of every row and column, in bytes, up to the 256 that cuBLASLt tells apart.
uint32_t alignment_of(const Operand& operand) {
  const auto line = static_cast<uint64_t>(std::max(operand.row_step, operand.column_step));
  return 1U << std::countr_zero(reinterpret_cast<uint64_t>(operand.data) | line | 256);
}

}  // namespace

int64_t element_size(cudaDataType type) {
  switch (type) {
    case CUDA_R_8I: return 1;
    case CUDA_R_16F:
    case CUDA_R_16BF: return 2;
    case CUDA_R_32F:
    case CUDA_R_32I: return 4;
    case CUDA_R_64F: return 8;
    default: return 0;
  }
}

Operand Storage::operand(const void* data) const {
  return Operand::stored(data, element_size(type), leading_dimension, batch_stride,
                         is_transposed != (order == CUBLASLT_ORDER_ROW));
}

int Matmul::run(const Product& product, const cublasLtMatmulAlgo_t* algorithm) const {
  const Layouts layouts(*this, product);
  return SLUICE_SIBLING(library, cublasLtMatmul)(
      handle, operation, alpha, product.a.data, layouts.a, product.b.data, layouts.b, beta,
      product.c.data, layouts.c, const_cast<void*>(product.d.data), layouts.d, algorithm, workspace,
      workspace_size, stream);
}

int Matmul::run(const Product& product, const Algorithm& algorithm) const {
  const auto named = std::bit_cast<cublasLtMatmulAlgo_t>(algorithm);
  return run(product, &named);
}

std::vector<Algorithm> Matmul::algorithms(const Product& product) const {
  cublasLtMatmulPreference_t preference = nullptr;
  if (SLUICE_SIBLING(library, cublasLtMatmulPreferenceCreate)(&preference)) return {};
  const auto prefer = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
    SLUICE_SIBLING(library, cublasLtMatmulPreferenceSetAttribute)(preference, attribute, &value,
                                                                  sizeof value);
  };
  prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, uint64_t{workspace_size});
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, alignment_of(product.a));
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, alignment_of(product.b));
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, alignment_of(product.c));
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, alignment_of(product.d));

  const Layouts layouts(*this, product);
  cublasLtMatmulHeuristicResult_t results[16];
  int count = 0;
  SLUICE_SIBLING(library, cublasLtMatmulAlgoGetHeuristic)
  (handle, operation, layouts.a, layouts.b, layouts.c, layouts.d, preference, std::size(results),
   results, &count);
  SLUICE_SIBLING(library, cublasLtMatmulPreferenceDestroy)(preference);

  std::vector<Algorithm> found(count);
  for (int i = 0; i < count; ++i) found[i] = std::bit_cast<Algorithm>(results[i].algo);
  return found;
}

}  // namespace sluice::share
