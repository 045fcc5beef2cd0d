#include "share/slicing/lt_call.h"

#include "share/runtime/symbols.h"
#include "support/log.h"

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
  Layouts(const LtCall& call, const Matmul& matmul)
      : a(call.library, call.a, matmul.m, matmul.k, matmul.batch),
        b(call.library, call.b, matmul.k, matmul.n, matmul.batch),
        c(call.library, call.c, matmul.m, matmul.n, matmul.batch),
        d(call.library, call.d, matmul.m, matmul.n, matmul.batch) {}

  Layout a, b, c, d;
};

// Of every row and column.
uint32_t line_alignment(const Operand& operand) {
  const auto line = static_cast<uintptr_t>(std::max(operand.row_step, operand.column_step));
  return alignment_of(reinterpret_cast<uintptr_t>(operand.data) | line);
}

// Slices get these as they are. The hook looks closer at the values of some.
constexpr int kSafeOperationAttributes[] = {
    CUBLASLT_MATMUL_DESC_COMPUTE_TYPE,   CUBLASLT_MATMUL_DESC_SCALE_TYPE,
    CUBLASLT_MATMUL_DESC_POINTER_MODE,   CUBLASLT_MATMUL_DESC_TRANSA,
    CUBLASLT_MATMUL_DESC_TRANSB,         CUBLASLT_MATMUL_DESC_EPILOGUE,
    CUBLASLT_MATMUL_DESC_BIAS_POINTER,   CUBLASLT_MATMUL_DESC_BIAS_BATCH_STRIDE,
    CUBLASLT_MATMUL_DESC_BIAS_DATA_TYPE, CUBLASLT_MATMUL_DESC_SM_COUNT_TARGET,
    CUBLASLT_MATMUL_DESC_FAST_ACCUM};
// What `Layout` sets.
constexpr int kSafeLayoutAttributes[] = {CUBLASLT_MATRIX_LAYOUT_TYPE,
                                         CUBLASLT_MATRIX_LAYOUT_ORDER,
                                         CUBLASLT_MATRIX_LAYOUT_ROWS,
                                         CUBLASLT_MATRIX_LAYOUT_COLS,
                                         CUBLASLT_MATRIX_LAYOUT_LD,
                                         CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT,
                                         CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET};

// The attributes that a library has for one type of descriptor, with their defaults.
template <class Descriptor, class Attribute>
class Defaults {
 public:
  template <class Name>
  using Get = cublasStatus_t (*)(Descriptor, Name, void*, size_t, size_t*);

  Defaults(Get<Attribute> get, Descriptor fresh)
      : get_(reinterpret_cast<Get<int>>(reinterpret_cast<void (*)()>(get))) {
    constexpr int kMostAttributes = 1024;  // Release 13.1 numbers them up to 38.
    for (int number = 0; number < kMostAttributes; ++number) {
      size_t size = 0;
      if (get_(fresh, number, nullptr, 0, &size)) continue;
      values_.emplace_back(number, read(fresh, number, size));
    }
  }

  // False if an attribute outside `safe` has been set.
  bool add_to_key(Descriptor descriptor, std::span<const int> safe, std::string& key) const {
    for (const auto& [number, preset] : values_) {
      const std::string value = read(descriptor, number, preset.size());
      if (std::is_same_v<Descriptor, cublasLtMatmulDesc_t> &&
          number == CUBLASLT_MATMUL_DESC_BIAS_POINTER) {
        append_bytes(key, alignment_of(static_cast<uint8_t>(value.at(0))));
      } else if (std::ranges::count(safe, number)) {
        key += value;
      } else if (value != preset) {
        log::debug("a cublasLtMatmul runs whole, since it sets attribute {}", number);
        return false;
      }
    }
    return !values_.empty();
  }

 private:
  std::string read(Descriptor descriptor, int number, size_t size) const {
    std::string value(size, '\0');
    get_(descriptor, number, value.data(), size, &size);
    return value;
  }

  Get<int> get_;  // Later releases have numbers that the enum can't hold.
  std::vector<std::pair<int, std::string>> values_;
};

struct LibraryDefaults {
  Defaults<cublasLtMatmulDesc_t, cublasLtMatmulDescAttributes_t> operation;
  Defaults<cublasLtMatrixLayout_t, cublasLtMatrixLayoutAttribute_t> layout;
};

std::shared_ptr<const LibraryDefaults> defaults_of(void* library) {
  auto& known = immortal<LockedMap<void*, std::shared_ptr<const LibraryDefaults>>>();
  if (auto found = known.find(library)) return found;
  cublasLtMatmulDesc_t operation = nullptr;
  SLUICE_SIBLING(library, cublasLtMatmulDescCreate)(&operation, CUBLAS_COMPUTE_32F, CUDA_R_32F);
  const Layout layout(library, {.leading_dimension = 1}, 1, 1, 1);
  const LibraryDefaults found{{SLUICE_SIBLING(library, cublasLtMatmulDescGetAttribute), operation},
                              {SLUICE_SIBLING(library, cublasLtMatrixLayoutGetAttribute), layout}};
  SLUICE_SIBLING(library, cublasLtMatmulDescDestroy)(operation);
  return known.put_if_missing(library, std::make_shared<const LibraryDefaults>(found));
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

bool is_plain_arithmetic(cublasComputeType_t compute) {
  return compute >= CUBLAS_COMPUTE_16F && compute <= CUBLAS_COMPUTE_32F_FAST_TF32;
}

Operand Storage::operand(const void* data) const {
  const int64_t size = element_size(type), line = size * leading_dimension;
  const bool is_row_major = is_transposed != (order == CUBLASLT_ORDER_ROW);
  return {data, size, is_row_major ? line : size, is_row_major ? size : line, size * batch_stride};
}

int LtCall::run(const Matmul& matmul, const cublasLtMatmulAlgo_t* algorithm) const {
  const Layouts layouts(*this, matmul);
  return SLUICE_SIBLING(library, cublasLtMatmul)(
      handle, operation, alpha, matmul.a.data, layouts.a, matmul.b.data, layouts.b, beta,
      matmul.c.data, layouts.c, const_cast<void*>(matmul.d.data), layouts.d, algorithm, workspace,
      workspace_size, stream);
}

int LtCall::run(const Matmul& matmul, const Algorithm& algorithm) const {
  const auto named = std::bit_cast<cublasLtMatmulAlgo_t>(algorithm);
  return run(matmul, &named);
}

std::vector<Algorithm> LtCall::algorithms(const Matmul& matmul) const {
  cublasLtMatmulPreference_t preference = nullptr;
  if (SLUICE_SIBLING(library, cublasLtMatmulPreferenceCreate)(&preference)) return {};
  const auto prefer = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
    SLUICE_SIBLING(library, cublasLtMatmulPreferenceSetAttribute)(preference, attribute, &value,
                                                                  sizeof value);
  };
  prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, uint64_t{workspace_size});
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, line_alignment(matmul.a));
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, line_alignment(matmul.b));
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, line_alignment(matmul.c));
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, line_alignment(matmul.d));

  const Layouts layouts(*this, matmul);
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

std::optional<std::string> vetted_attributes(void* library, cublasLtMatmulDesc_t operation,
                                             std::span<const cublasLtMatrixLayout_t> layouts) {
  const auto defaults = defaults_of(library);
  std::string key;
  bool is_safe = defaults->operation.add_to_key(operation, kSafeOperationAttributes, key);
  for (cublasLtMatrixLayout_t layout : layouts) {
    is_safe = is_safe && defaults->layout.add_to_key(layout, kSafeLayoutAttributes, key);
  }
  return is_safe ? std::optional(key) : std::nullopt;
}

}  // namespace sluice::share
