#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "sluice/tensor.h"

// The innermost steps of a matmul, for each instruction set that has them.
namespace sluice::cpu::direct {

// A tile of the result stays in registers: this many rows of up to this many vectors.
inline constexpr int kTileRows = 6;
inline constexpr int kMostTileVectors = 4;
inline constexpr int kMostTileColumns = 64;
inline constexpr int kCacheLine = 64;
inline constexpr int kFetchBytes = 2 * kCacheLine;

// Some weights where they lie. One of the strides, which are in elements, is 1.
struct Weights {
  const void* data;
  DType dtype;
  int64_t terms, columns;
  int64_t term_stride, column_stride;
};

// result[i][j] = start[i][j] + the sum over t of x[rows[i] + terms[t]] * panel[t][j].
struct Tile {
  const float* x;
  const int64_t* rows;
  std::span<const int64_t> terms;
  const float* panel;
  const float* start;
  int64_t start_pitch;
  float* result;
  int64_t result_pitch;
  // Meanwhile, kFetchBytes at each of these offsets come into the cache. They needn't be valid.
  const void* fetch_base;
  std::span<const int64_t> fetch;  // Not empty.
};

// result = sums + residual, and then a ReLU if asked. The sums may lie where the result does.
struct Finish {
  const float* sums;
  int64_t sums_pitch;
  const float* residual;  // May be null. It lies as the result does.
  float* result;
  int64_t result_pitch, rows, columns;
  bool rectifies;
};

struct TileKernels {
  int lanes;
  int columns;  // Of a whole tile, and so the pitch of a panel.
  // Copies weights into a panel, as float32. Zeros fill up the last vector of each term.
  void (*pack)(const Weights& weights, float* panel);
  // By the numbers of rows and of vectors, each less one.
  std::array<std::array<void (*)(const Tile&), kMostTileVectors>, kTileRows> multiply;
  // From float32 or bfloat16, and back.
  void (*widen)(const void* from, DType dtype, float* to, int64_t count);
  void (*narrow)(const float* from, void* to, DType dtype, int64_t count);
  void (*finish)(const Finish& block);
};

// Those that this processor can run, the fastest first.
std::span<const TileKernels> tile_kernels();

// Runs a Tile of any number of rows.
void multiply_rows(const TileKernels& kernels, const Tile& whole, int64_t rows, int64_t vectors);
// Tile::fetch for a panel of weights that lie like these.
std::vector<int64_t> fetch_offsets(const Weights& panel);

}  // namespace sluice::cpu::direct
