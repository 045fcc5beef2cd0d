// The loops of a generated matmul. It follows tiles.cuh. Either way of multiplying leaves a block's
// totals at the start of its shared memory, in rows of kColumns + kTotalsPadding.

constexpr int kTotalsPadding = 8;

FN f32* block_totals() { return reinterpret_cast<f32*>(dynamic_shared_memory()); }

template <int kPitch, int kRowsKept, int kRows, int kColumns>
FN void put_sums(f32* to, const Sums<kRows, kColumns>& sums) {
#pragma unroll
  for (int i = 0; i < sums.kCount; ++i) {
    if (band_of(sums, i) * 8 < kRowsKept)
      to[row_of(sums, i) * kPitch + column_of(sums, i)] = sums.at[i];
  }
}

// For each of the first `rows`, the sum of term(row, word) over its words.
template <int kThreads, int kRows, class Index, class Term>
FN void sum_rows(f32 (&totals)[kRows], Index rows, Index words, Term term) {
  constexpr int kSharers = kThreads / kRows;
  const Index row = threadIdx.x / kSharers, sharer = threadIdx.x % kSharers;
  f32 total = 0;
  for (Index word = sharer; word < words; word += kSharers)
    total += term(least(row, rows - 1), word);
  total = join_threads<fold_add, kThreads, 1, kSharers>(total);
  if (sharer == 0) totals[row] = total;
  __syncthreads();
}

// For few rows, or a small result. The factors go from memory straight to the tensor cores, kWords
// words at a time: they don't mind in which order a lane's elements lie along the depth, if that is
// the same for both factors. Warps share out the depth, and each has kAhead loads in flight for
// every 8 columns. left(row, step) and right(column, lane's column, step) give Arrays of words.
// prepare() runs while the first are on their way, and `left` may need it if there are few rows.
template <class T, int kWarps, int kRows, int kColumns, int kWords, int kAhead, class Index,
          class Prepare, class Left, class Right>
FN void multiply_streams(Index steps, Prepare prepare, Left left, Right right) {
  constexpr int kRound = kWarps * kAhead * 4, kBands = kRows > 8 ? kRows / 8 : 2;
  constexpr bool kLoadsLeftAhead = kRows > 16;
  const int line = lane_number() / 4;
  const bool is_even = steps % kRound == 0;  // Usually known, which spares the tests.
  const auto clamped = [&](Index step) INLINE { return is_even ? step : least(step, steps - 1); };
  Array<uint4, kWords> a[kAhead][kBands] = {}, b[kAhead][kColumns / 8];
  Sums<8 * kBands, kColumns> sums = {};

  const auto load_left = [&](int ahead, Index step) INLINE {
#pragma unroll
    for (int i = 0; i < kRows / 8; ++i) a[ahead][i] = left(8 * i + line, clamped(step));
  };
  const auto load = [&](int ahead, Index step) INLINE {
#pragma unroll
    for (int i = 0; i < kColumns / 8; ++i) b[ahead][i] = right(8 * i, line, clamped(step));
    if (kLoadsLeftAhead) load_left(ahead, step);
  };
  const auto add = [&](int ahead, Index step, bool inside) INLINE {
    if (!kLoadsLeftAhead) load_left(ahead, step);
#pragma unroll
    for (int word = 0; word < kWords; ++word) {
#pragma unroll
      for (int band = 0; band < kBands; band += 2) {
        const uint4 u = word_if(inside, a[ahead][band].items[word]);
        const uint4 l = word_if(inside, a[ahead][band + 1].items[word]);
#pragma unroll
        for (int i = 0; i < kColumns / 8; ++i) {
          const uint4 w = word_if(inside, b[ahead][i].items[word]);
          f32* place = sums.at + band * kColumns / 4 + 4 * i;
          multiply_add(T{}, place, {u.x, l.x, u.y, l.y}, w.x, w.y);
          multiply_add(T{}, place, {u.z, l.z, u.w, l.w}, w.z, w.w);
        }
      }
    }
  };

  Index own = warp_number() * kAhead * 4 + lane_number() % 4;
#pragma unroll
  for (int ahead = 0; ahead < kAhead; ++ahead) load(ahead, own + 4 * ahead);
  prepare();
#pragma unroll 1
  for (Index left_to_do = steps; left_to_do > kRound; left_to_do -= kRound, own += kRound) {
#pragma unroll
    for (int ahead = 0; ahead < kAhead; ++ahead) {
      add(ahead, own + 4 * ahead, true);
      load(ahead, own + 4 * ahead + kRound);
    }
  }
#pragma unroll
  for (int ahead = 0; ahead < kAhead; ++ahead)
    add(ahead, own + 4 * ahead, is_even || own + 4 * ahead < steps);

  constexpr int kPitch = kColumns + kTotalsPadding;
  put_sums<kPitch, kRows>(block_totals() + warp_number() * kRows * kPitch, sums);
  __syncthreads();
  for (int i = threadIdx.x; i < kRows * kColumns; i += 32 * kWarps) {
    f32* place = block_totals() + i / kColumns * kPitch + i % kColumns;
    f32 total = *place;
#pragma unroll
    for (int warp = 1; warp < kWarps; ++warp) total += place[warp * kRows * kPitch];
    *place = total;
  }
  __syncthreads();
}

// For any shape. The warps form a grid over the result. load(stage, step) starts to fill one of
// kStages pairs of tiles, and add(sums, stage, row, column) multiplies them.
template <int kWarpsDown, int kWarpsAcross, int kRows, int kColumns, int kStages, class Index,
          class Load, class Add>
FN void multiply_tiles(Index steps, Load load, Add add) {
  constexpr int kWarpRows = kRows / kWarpsDown, kWarpColumns = kColumns / kWarpsAcross;
  const int row = warp_number() / kWarpsAcross * kWarpRows;
  const int column = warp_number() % kWarpsAcross * kWarpColumns;
  Sums<kWarpRows, kWarpColumns> sums = {};
  for (Index step = 1 - kStages; step < steps; ++step) {
    await_copies_but<kStages - 2>();
    __syncthreads();
    const Index ahead = step + kStages - 1;
    if (ahead < steps) load(rem<Index>(ahead, kStages), ahead);
    end_group_of_copies();
    if (step >= 0) add(sums, rem<Index>(step, kStages), row, column);
  }
  __syncthreads();
  constexpr int kPitch = kColumns + kTotalsPadding;
  put_sums<kPitch, kWarpRows>(block_totals() + row * kPitch + column, sums);
  __syncthreads();
}

// Calls finish(row, group, its totals) for each group of kLanes columns that exists.
template <int kThreads, int kRows, int kColumns, int kPitch, int kLanes, class Index, class Finish>
FN void finish_totals(Index first_row, Index rows, Index first_column, Index columns,
                      Finish finish) {
  constexpr int kGroups = kColumns / kLanes;
#pragma unroll 1
  for (int i = threadIdx.x; i < kRows * kGroups; i += kThreads) {
    const Index row = first_row + i / kGroups, column = first_column + i % kGroups * kLanes;
    if (row < rows && column < columns)
      finish(row, quot<Index>(column, kLanes),
             block_totals() + i / kGroups * kPitch + i % kGroups * kLanes);
  }
}
