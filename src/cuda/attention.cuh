// The parts of a generated attention. It follows tiles.cuh.

// Which batch and tile of rows a block takes. Batches go in groups that the cache can hold, and
// within one the tiles go in order. So if the first tiles have the most work, no long one is last.
template <class Index>
struct Task {
  Index batch, row_tile;
};
template <class Index>
FN Task<Index> task_of(Index block, Index batches, Index row_tiles, Index group) {
  const Index first = quot<Index>(block, group * row_tiles) * group;
  const Index place = block - first * row_tiles;
  const Index size = batches % group == 0 ? group : least<Index>(group, batches - first);
  return {first + rem<Index>(place, size), row_tiles == 1 ? 0 : quot<Index>(place, size)};
}

// Goes through the tiles of columns that aren't hidden. A warp looks at 32 at a time.
template <class Index>
struct Walk {
  Index next, end;
  u32 found = 0;  // Among the 32 before `next`.
};

// Gives `end` when there are no more.
template <class Index, class IsHidden>
FN Index next_tile(Walk<Index>& walk, IsHidden is_hidden) {
  for (; walk.found == 0; walk.next += 32) {
    if (walk.next >= walk.end) return walk.end;
    const Index tile = walk.next + lane_number();
    walk.found = __ballot_sync(~0u, tile < walk.end && !is_hidden(tile));
  }
  const Index tile = walk.next - 33 + __ffs(walk.found);
  walk.found &= walk.found - 1;
  return tile;
}

FN f32 minus_infinity() { return bit_cast<f32>(0xff800000u); }

// exp(product * scale - shift), in two instructions and one for each shift.
FN f32 shifted_exp(f32 product, f32 scale, f32 shift) {
  return approximate_exp2(fmaf(product, scale * kLog2E, shift * -kLog2E));
}

// For each of a lane's rows: the top score so far, and its own part of the sum of exp(score - top).
template <int kRows>
struct Softmax {
  f32 top[kRows / 8], total[kRows / 8];
  f32 scale;  // Positive. Scores and tops are yet to be multiplied by it.
};

template <int kRows>
FN Softmax<kRows> start_softmax(f32 scale) {
  Softmax<kRows> softmax = {{}, {}, scale};
#pragma unroll
  for (f32& top : softmax.top) top = minus_infinity();
  return softmax;
}

template <int kRows, int kColumns>
FN void scale_rows(Sums<kRows, kColumns>& sums, const f32 (&factors)[kRows / 8]) {
#pragma unroll
  for (int i = 0; i < sums.kCount; ++i) sums.at[i] *= factors[band_of(sums, i)];
}

// Turns a tile's scores into weights, and scales the sums so far to match them.
template <int kRows, int kColumns, class... Earlier>
FN void soften(Softmax<kRows>& softmax, Sums<kRows, kColumns>& scores, Earlier&... sums) {
  f32 shifts[kRows / 8], factors[kRows / 8];
  const f32 scale = softmax.scale * kLog2E;
#pragma unroll
  for (int band = 0; band < kRows / 8; ++band) shifts[band] = softmax.top[band];
#pragma unroll
  for (int i = 0; i < scores.kCount; ++i)
    shifts[band_of(scores, i)] = op_maximum(shifts[band_of(scores, i)], scores.at[i]);
#pragma unroll
  for (int band = 0; band < kRows / 8; ++band) {
    const f32 top = join_threads<fold_maximum, 32, 1, 4>(shifts[band]);
    shifts[band] = top == minus_infinity() ? 0 : top;
    factors[band] = approximate_exp2((softmax.top[band] - shifts[band]) * scale);
    softmax.top[band] = top;
    softmax.total[band] *= factors[band];
  }
#pragma unroll
  for (int i = 0; i < scores.kCount; ++i) {
    scores.at[i] = approximate_exp2((scores.at[i] - shifts[band_of(scores, i)]) * scale);
    softmax.total[band_of(scores, i)] += scores.at[i];
  }
  (scale_rows(sums, factors), ...);
}

// Divides the sums by their rows' totals, and gives the logarithms of those, twice each.
template <int kRows, class... Finished>
FN Sums<kRows, 8> finish_softmax(const Softmax<kRows>& softmax, Finished&... sums) {
  Sums<kRows, 8> logarithms;
  f32 factors[kRows / 8];
#pragma unroll
  for (int band = 0; band < kRows / 8; ++band) {
    const f32 total = join_threads<fold_add, 32, 1, 4>(softmax.total[band]);
    factors[band] = total == 0 ? 0 : 1 / total;
    logarithms.at[2 * band] = logarithms.at[2 * band + 1] =
        softmax.top[band] * softmax.scale + logf(total);
  }
  (scale_rows(sums, factors), ...);
  return logarithms;
}

// Calls finish(row, group, its sums) for each group of kLanes columns that exists.
template <int kLanes, class Index, int kRows, int kColumns, class Finish>
FN void finish_sums(const Sums<kRows, kColumns>& sums, Index first_row, Index rows, int columns,
                    Finish finish) {
#pragma unroll
  for (int i = 0; i < sums.kCount; i += kLanes) {
    const Index row = first_row + row_of(sums, i);
    if (row < rows && column_of(sums, i) < columns)
      finish(row, column_of(sums, i) / kLanes, sums.at + i);
  }
}
