// The parts of a generated attention. It follows runtime/ops.hpp. A task's rows are the lanes of
// its vectors, so nothing is ever summed across a vector.

#if defined(__AVX512F__)
constexpr int kVectorFloats = 16, kVectorsAtOnce = 4;
#elif defined(__AVX__)
constexpr int kVectorFloats = 8, kVectorsAtOnce = 2;
#else
constexpr int kVectorFloats = 4, kVectorsAtOnce = 2;
#endif
typedef f32 Vector __attribute__((vector_size(4 * kVectorFloats), may_alias));

// sums[i][lane] += factors[i * kStride + k * kDepthStride] * lines[k][lane], for all k.
template <int kStride, int kDepthStride, int kCount, int kDepth, int kLanes>
__attribute__((noinline, optimize("fp-contract=fast"))) static void multiply(
    f32 (&sums)[kCount][kLanes], const f32* factors, const f32 (&lines)[kDepth][kLanes]) {
  constexpr int kAcross =
      kLanes / kVectorFloats < kVectorsAtOnce ? kLanes / kVectorFloats : kVectorsAtOnce;
  constexpr int kDown = kCount % 4 == 0 ? 4 : 1;
  for (int first = 0; first < kCount; first += kDown) {
    for (int lane = 0; lane < kLanes; lane += kAcross * kVectorFloats) {
      Vector held[kDown][kAcross] = {};
      for (int k = 0; k < kDepth; ++k) {
#pragma GCC unroll 16
        for (int n = 0; n < kDown * kAcross; ++n) {
          held[n / kAcross][n % kAcross] +=
              factors[(first + n / kAcross) * kStride + k * kDepthStride] *
              ((const Vector*)&lines[k][lane])[n % kAcross];
        }
      }
#pragma GCC unroll 16
      for (int n = 0; n < kDown * kAcross; ++n)
        ((Vector*)&sums[first + n / kAcross][lane])[n % kAcross] += held[n / kAcross][n % kAcross];
    }
  }
}

template <int kCount, int kLanes>
FN void scale_lanes(f32 (&sums)[kCount][kLanes], const f32 (&factors)[kLanes]) {
  for (int i = 0; i < kCount; ++i) {
#pragma omp simd
    for (int lane = 0; lane < kLanes; ++lane) sums[i][lane] *= factors[lane];
  }
}

// For each row: the top score so far, and the sum of exp(score - top).
template <int kLanes>
struct Softmax {
  f32 top[kLanes], total[kLanes] = {};
  Softmax() {
    for (f32& score : top) score = -__builtin_inff();
  }
};

// Turns a tile's scores into weights, and scales the sums so far to match them.
template <int kColumns, int kLanes, class... Earlier>
FN void soften(Softmax<kLanes>& softmax, f32 (&scores)[kColumns][kLanes], Earlier&... sums) {
  f32 shifts[kLanes], factors[kLanes], added[kLanes] = {};
  __builtin_memcpy(shifts, softmax.top, sizeof shifts);
  for (int i = 0; i < kColumns; ++i) {
#pragma omp simd
    for (int lane = 0; lane < kLanes; ++lane)
      shifts[lane] = scores[i][lane] > shifts[lane] ? scores[i][lane] : shifts[lane];
  }
#pragma omp simd
  for (int lane = 0; lane < kLanes; ++lane) {
    const f32 top = shifts[lane];
    shifts[lane] = top == -__builtin_inff() ? 0 : top;
    factors[lane] = op_exp(softmax.top[lane] - shifts[lane]);
    softmax.top[lane] = top;
  }
  for (int i = 0; i < kColumns; ++i) {
#pragma omp simd
    for (int lane = 0; lane < kLanes; ++lane)
      added[lane] += scores[i][lane] = op_exp(scores[i][lane] - shifts[lane]);
  }
#pragma omp simd
  for (int lane = 0; lane < kLanes; ++lane)
    softmax.total[lane] = softmax.total[lane] * factors[lane] + added[lane];
  (scale_lanes(sums, factors), ...);
}

// Divides the sums by their rows' totals, and gives the logarithms of those.
template <int kLanes, class... Finished>
FN void finish_softmax(const Softmax<kLanes>& softmax, f32 (&logarithms)[1][kLanes],
                       Finished&... sums) {
  f32 factors[kLanes];
#pragma omp simd
  for (int lane = 0; lane < kLanes; ++lane) {
    factors[lane] = softmax.total[lane] == 0 ? 0 : 1 / softmax.total[lane];
    logarithms[0][lane] = softmax.top[lane] + op_log(softmax.total[lane]);
  }
  (scale_lanes(sums, factors), ...);
}
