#pragma once

#include <cublasLt.h>
#include <cublas_v2.h>
#include <cuda.h>

#include <random>
#include <string>
#include <vector>

// Long matmuls, with padding in every matrix.
namespace matmul {

constexpr int kDepth = 1 << 18;

class Matrices {
 public:
  Matrices(const std::string& layout, int m, int n, int batch)
      : op_a_(layout[0] == 'T' ? CUBLAS_OP_T : CUBLAS_OP_N),
        op_b_(layout[1] == 'T' ? CUBLAS_OP_T : CUBLAS_OP_N),
        m_(m),
        n_(n),
        batch_(batch) {
    std::minstd_rand random(1);
    for (auto* matrix : {&a_, &b_, &c_}) {
      for (float& value : *matrix) value = static_cast<float>(random() % 16);
    }
  }

  void multiply() {
    if (batch_ == 1) {
      cublasSgemm(nullptr, op_a_, op_b_, m_, n_, kDepth, &kAlpha, a_.data(), lda_, b_.data(), ldb_,
                  &kBeta, c_.data(), ldc_);
    } else {
      cublasSgemmStridedBatched(nullptr, op_a_, op_b_, m_, n_, kDepth, &kAlpha, a_.data(), lda_,
                                stride_, b_.data(), ldb_, stride_, &kBeta, c_.data(), ldc_,
                                stride_c_, batch_);
    }
  }

  void multiply_lt(bool is_of_layout, int attribute, int64_t value) {
    const auto layout = [&](int rows, int columns, int leading, int64_t stride) {
      cublasLtMatrixLayout_t made = nullptr;
      cublasLtMatrixLayoutCreate(&made, CUDA_R_32F, rows, columns, leading);
      cublasLtMatrixLayoutSetAttribute(made, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, &batch_, 4);
      cublasLtMatrixLayoutSetAttribute(made, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, &stride,
                                       8);
      return made;
    };
    auto *a = layout(m_, kDepth, lda_, stride_), *b = layout(kDepth, n_, ldb_, stride_),
         *c = layout(m_, n_, ldc_, stride_c_);
    cublasLtMatmulDesc_t operation = nullptr;
    cublasLtMatmulDescCreate(&operation, CUBLAS_COMPUTE_32F, CUDA_R_32F);
    const auto set = [&](int name, int64_t to) {
      cublasLtMatmulDescSetAttribute(operation, cublasLtMatmulDescAttributes_t(name), &to, 8);
    };
    set(CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
    set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, reinterpret_cast<int64_t>(b_.data()));
    if (is_of_layout) {
      cublasLtMatrixLayoutSetAttribute(a, cublasLtMatrixLayoutAttribute_t(attribute), &value, 8);
    } else {
      set(attribute, value);
    }
    cublasLtMatmul(nullptr, operation, &kAlpha, a_.data(), a, b_.data(), b, &kBeta, c_.data(), c,
                   c_.data(), c, nullptr, nullptr, 0, nullptr);
  }

  long checksum() const {
    cuCtxSynchronize();
    long sum = 0;
    for (const float value : c_) sum = (sum * 31 + static_cast<long>(value)) % 1000000007;
    return sum;
  }

 private:
  static constexpr float kAlpha = 2, kBeta = 3;

  cublasOperation_t op_a_, op_b_;
  int m_, n_, batch_;
  int lda_ = (op_a_ ? 8 : m_) + 3, ldb_ = (op_b_ ? n_ : 8) + 5, ldc_ = m_ + 7;
  long stride_ = 16L * (std::max(m_, n_) + 8), stride_c_ = long{ldc_} * n_ + 11;
  std::vector<float> a_ = std::vector<float>(stride_ * batch_), b_ = a_;
  std::vector<float> c_ = std::vector<float>(stride_c_ * batch_);
};

inline long multiply_wrongly() {
  const float one = 1;
  return cublasSgemm(nullptr, CUBLAS_OP_N, CUBLAS_OP_N, 2048, 2048, kDepth, &one, nullptr, 2048,
                     nullptr, 2048, &one, nullptr, 1);
}

}  // namespace matmul
