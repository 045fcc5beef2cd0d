#include "cpu/direct/tiles.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <utility>
#include <vector>

#include "support/rounding.h"

// The code is written once, with the compiler's generic vectors, and is inlined into functions that
// name an instruction set. Loops over registers must be unrolled, or their arrays stay in memory.
#define SLUICE_INLINE [[gnu::always_inline]] static inline
#define SLUICE_UNROLL _Pragma("GCC unroll 16")

namespace sluice::cpu::direct {
namespace {

using Half = uint16_t;  // The bits of a bfloat16.

SLUICE_INLINE float widened(float x) { return x; }
SLUICE_INLINE float widened(Half x) { return std::bit_cast<float>(uint32_t{x} << 16); }

SLUICE_INLINE void widen(const void* from, DType dtype, float* to, int64_t count) {
  if (dtype == DType::kFloat32) return void(std::memcpy(to, from, count * sizeof(float)));
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) to[i] = widened(static_cast<const Half*>(from)[i]);
}

SLUICE_INLINE void narrow(const float* from, void* to, DType dtype, int64_t count) {
  if (dtype == DType::kFloat32) return void(std::memcpy(to, from, count * sizeof(float)));
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) {
    const auto bits = __builtin_bit_cast(uint32_t, from[i]);
    const uint32_t rounded = bits + 0x7fff + (bits >> 16 & 1);
    static_cast<Half*>(to)[i] = (__builtin_isnan(from[i]) ? 0x7fc00000 : rounded) >> 16;
  }
}

template <class T, int kLanes>
struct Lanes {
  using Vector [[gnu::vector_size(kLanes * sizeof(T)), gnu::aligned(1), gnu::may_alias]] = T;
};

template <int kLanes, int kTileVectors>
struct Generic {
  using Floats = typename Lanes<float, kLanes>::Vector;
  using Words = typename Lanes<uint32_t, kLanes>::Vector;
  using Halves = typename Lanes<Half, kLanes>::Vector;
  static constexpr int kWidth = kLanes, kVectors = kTileVectors, kColumns = kLanes * kTileVectors;

  SLUICE_INLINE void load(Floats& to, const float* from) {
    to = *reinterpret_cast<const Floats*>(from);
  }
  SLUICE_INLINE void load(Floats& to, const Half* from) {
    to = Floats(__builtin_convertvector(*reinterpret_cast<const Halves*>(from), Words) << 16);
  }
  SLUICE_INLINE void store(float* to, const Floats& from) { *reinterpret_cast<Floats*>(to) = from; }

  // In each group of 2 * kBlock lanes, a's second half and b's first change places.
  template <int kBlock, int... kLane>
  SLUICE_INLINE void exchange(Floats& a, Floats& b, std::integer_sequence<int, kLane...>) {
    const Floats low =
        __builtin_shufflevector(a, b, (kLane & kBlock ? kLanes + kLane - kBlock : kLane)...);
    b = __builtin_shufflevector(a, b, (kLane & kBlock ? kLanes + kLane : kLane + kBlock)...);
    a = low;
  }

  template <int kBlock = kLanes / 2>
  SLUICE_INLINE void transpose(Floats* rows) {
    SLUICE_UNROLL for (int i = 0; i < kLanes; ++i) {
      if (i & kBlock) continue;
      exchange<kBlock>(rows[i], rows[i + kBlock], std::make_integer_sequence<int, kLanes>());
    }
    if constexpr (kBlock > 1) transpose<kBlock / 2>(rows);
  }

  template <class T>
  SLUICE_INLINE void pack(const Weights& weights, float* panel) {
    const auto [data, dtype, terms, columns, term_stride, column_stride] = weights;
    for (int64_t column = 0; column < columns; column += kLanes) {
      const T* from = static_cast<const T*>(data) + column * column_stride;
      float* to = panel + column;
      const bool is_whole = column + kLanes <= columns;
      int64_t term = 0;
      for (; is_whole && column_stride == 1 && term < terms; ++term) {
        Floats row;
        load(row, from + term * term_stride);
        store(to + term * kColumns, row);
      }
      for (; is_whole && term + kLanes <= terms; term += kLanes) {
        Floats rows[kLanes];
        SLUICE_UNROLL for (int i = 0; i < kLanes; ++i)
            load(rows[i], from + i * column_stride + term);
        transpose(rows);
        SLUICE_UNROLL for (int i = 0; i < kLanes; ++i) store(to + (term + i) * kColumns, rows[i]);
      }
      for (; term < terms; ++term) {
        store(to + term * kColumns, Floats{});
        for (int64_t i = 0; i < kLanes && column + i < columns; ++i) {
          to[term * kColumns + i] = widened(from[term * term_stride + i * column_stride]);
        }
      }
    }
  }

  SLUICE_INLINE void finish(const Finish& block) {
    const auto [sums, sums_pitch, residual, result, pitch, rows, columns, rectifies] = block;
    const float least = rectifies ? 0 : -__builtin_inff();
    for (int64_t row = 0; row < rows; ++row) {
      const float* from = sums + row * sums_pitch;
      int64_t at = row * pitch;
      const int64_t end = at + columns;
      for (; at + kLanes <= end; at += kLanes, from += kLanes) {
        Floats sum, more;
        load(sum, from);
        if (residual) load(more, residual + at), sum += more;
        store(result + at, sum < least ? least : sum);
      }
      for (; at < end; ++at, ++from) {
        const float sum = residual ? *from + residual[at] : *from;
        result[at] = sum < least ? least : sum;
      }
    }
  }

  SLUICE_INLINE void pack_any(const Weights& weights, float* panel) {
    weights.dtype == DType::kFloat32 ? pack<float>(weights, panel) : pack<Half>(weights, panel);
  }

  template <int kRows, int kUsed>
  SLUICE_INLINE void add_term(Floats (&sums)[kRows][kUsed], const float* const* rows,
                              int64_t offset, const float* weights) {
    Floats vectors[kUsed];
    SLUICE_UNROLL for (int j = 0; j < kUsed; ++j) load(vectors[j], weights + j * kLanes);
    SLUICE_UNROLL for (int i = 0; i < kRows; ++i) {
      SLUICE_UNROLL for (int j = 0; j < kUsed; ++j) sums[i][j] += rows[i][offset] * vectors[j];
    }
  }

  template <int kRows, int kUsed>
  SLUICE_INLINE void multiply(const Tile& tile) {
    constexpr int kTermsPerFetch = 4;
    Floats sums[kRows][kUsed] = {};
    const float* rows[kRows];
    SLUICE_UNROLL for (int i = 0; i < kRows; ++i) {
      rows[i] = tile.x + tile.rows[i];
      asm("" : "+r"(rows[i]));  // Or the loop adds x again for each element.
    }
    const float* ahead = tile.result;
    for (int i = 0; tile.start != tile.result && i < kRows; ++i, ahead += tile.result_pitch) {
      SLUICE_UNROLL for (int j = 0; j < kUsed; ++j) __builtin_prefetch(ahead + j * kLanes, 0, 2);
    }
    const int64_t* term = tile.terms.data();
    const int64_t* const end = term + tile.terms.size();
    const float* weights = tile.panel;
    // Fetches are spread evenly, as a burst would hold up the panel's loads. 16 bits are a
    // fraction.
    const uint32_t rounds = tile.terms.size() / kTermsPerFetch;
    const uint32_t pace = uint32_t(tile.fetch.size() << 16) / (rounds + 1);
    const int64_t* fetch = tile.fetch.data();
    const auto* fetch_base = static_cast<const char*>(tile.fetch_base);
    for (uint32_t at = 0; end - term >= kTermsPerFetch; at += pace) {
      __builtin_prefetch(fetch_base + fetch[at >> 16], 0, 2);
      __builtin_prefetch(fetch_base + fetch[at >> 16] + kCacheLine, 0, 2);
      SLUICE_UNROLL for (int t = 0; t < kTermsPerFetch; ++t, weights += kColumns) {
        add_term(sums, rows, *term++, weights);
      }
    }
    for (; term != end; weights += kColumns) add_term(sums, rows, *term++, weights);

    const float* start = tile.start;
    float* result = tile.result;
    const int64_t start_pitch = tile.start_pitch, result_pitch = tile.result_pitch;
    SLUICE_UNROLL for (int i = 0; i < kRows; ++i, start += start_pitch, result += result_pitch) {
      SLUICE_UNROLL for (int j = 0; j < kUsed; ++j) {
        Floats before;
        load(before, start + j * kLanes);
        store(result + j * kLanes, before + sums[i][j]);
      }
    }
  }
};

// Set::run<f> is f, compiled for that instruction set.
template <class Set, int... kTile>
TileKernels kernels_for(std::integer_sequence<int, kTile...>) {
  TileKernels kernels{Set::kWidth, Set::kColumns};
  kernels.pack = Set::template run<Set::pack_any>;
  kernels.widen = Set::template run<widen>;
  kernels.narrow = Set::template run<narrow>;
  kernels.finish = Set::template run<Set::finish>;
  ((kernels.multiply[kTile % kTileRows][kTile / kTileRows] =
        Set::template run<Set::template multiply<kTile % kTileRows + 1, kTile / kTileRows + 1>>),
   ...);
  return kernels;
}

template <class Set>
TileKernels kernels_for() {
  return kernels_for<Set>(std::make_integer_sequence<int, kTileRows * Set::kVectors>());
}

#ifdef __x86_64__
struct Avx512 : Generic<16, 4> {
  template <auto kFunction, class... Arguments>
  [[gnu::target("avx512f,avx512bw,avx512vl,fma")]] static void run(Arguments... arguments) {
    kFunction(arguments...);
  }
};

struct Avx2 : Generic<8, 2> {
  template <auto kFunction, class... Arguments>
  [[gnu::target("avx2,fma")]] static void run(Arguments... arguments) {
    kFunction(arguments...);
  }
};
#endif

}  // namespace

std::span<const TileKernels> tile_kernels() {
  static const std::vector<TileKernels> usable = [] {
    std::vector<TileKernels> found;
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx512bw")) found.push_back(kernels_for<Avx512>());
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
      found.push_back(kernels_for<Avx2>());
    }
#endif
    return found;
  }();
  return usable;
}

// The tiles' heights differ by one at most, since low tiles are slow.
void multiply_rows(const TileKernels& kernels, const Tile& whole, int64_t rows, int64_t vectors) {
  const int64_t tiles = ceil_div(rows, kTileRows);
  const int64_t low = rows / tiles, high_tiles = rows % tiles;
  const size_t lines = ceil_div(whole.fetch.size(), tiles);
  Tile tile = whole;
  for (int64_t i = 0; i < tiles; ++i) {
    const int64_t height = low + (i < high_tiles);
    tile.fetch = whole.fetch.subspan(std::min(i * lines, whole.fetch.size() - lines), lines);
    kernels.multiply[height - 1][vectors - 1](tile);
    tile.rows += height;
    tile.start += height * tile.start_pitch;
    tile.result += height * tile.result_pitch;
  }
}

std::vector<int64_t> fetch_offsets(const Weights& panel) {
  const bool by_term = panel.column_stride == 1;
  const int64_t size = size_of(panel.dtype);
  const int64_t pitch = (by_term ? panel.term_stride : panel.column_stride) * size;
  std::vector<int64_t> offsets;
  for (int64_t run = 0; run < (by_term ? panel.terms : panel.columns); ++run) {
    for (int64_t byte = 0; byte < (by_term ? panel.columns : panel.terms) * size;
         byte += kFetchBytes)
      offsets.push_back(run * pitch + byte);
  }
  return offsets;
}

}  // namespace sluice::cpu::direct
