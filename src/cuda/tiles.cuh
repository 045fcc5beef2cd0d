// Tiles of halves in shared memory, and their products on tensor cores. It follows collectives.cuh.
//
// A word is 8 halves. A source is a generated function of a line and of a word's number along it.
// It gives the word's address or, if the elements have to be computed, an Array of words.

FN int lane_number() { return threadIdx.x % 32; }
FN int warp_number() { return threadIdx.x / 32; }

template <class T>
FN uint4 pack_word(f32 a, f32 b, f32 c, f32 d, f32 e, f32 f, f32 g, f32 h) {
  return {pack(T{}, a, b), pack(T{}, c, d), pack(T{}, e, f), pack(T{}, g, h)};
}
FN uint4 word_if(bool wanted, uint4 word) { return wanted ? word : uint4{}; }

// As a function it makes no branch.
FN const void* choose(bool first, const void* a, const void* b) { return first ? a : b; }

template <int kWords>
FN Array<uint4, kWords> read_words(const void* from) {
  return *static_cast<const Array<uint4, kWords>*>(from);
}
template <int kWords>
FN Array<uint4, kWords> read_words(Array<uint4, kWords> words) {
  return words;
}

FN void put_word(uint4* to, const void* from, bool wanted) { start_copy(to, from, wanted); }
FN void put_word(uint4* to, Array<uint4, 1> from, bool wanted) {
  *to = word_if(wanted, from.items[0]);
}

// Lines of kWords words. One more word after each keeps eight lines in different banks.
template <int kWords>
struct Tile {
  uint4* start;
};
// A tile whose lines run across the axis that a product sums along.
template <int kWords>
struct Transposed {
  uint4* start;
};

template <int kWords>
FN Tile<kWords> from_line(Tile<kWords> tile, int line, int word = 0) {
  return {tile.start + line * (kWords + 1) + word};
}
template <int kWords>
FN Transposed<kWords> transposed(Tile<kWords> tile) {
  return {tile.start};
}

// A tile for warp groups. Each panel has 8 words of every line, which a swizzle spreads over the
// banks.
template <int kLines>
struct Panels {
  uint4* start;
};
template <int kLines>
FN int unswizzled(Panels<kLines>, int line, int word) {
  return (word / 8 * kLines + line) * 8 + word % 8;
}
template <int kLines>
FN Factor factor_at(Panels<kLines> tile, int line, int word) {
  return {tile.start, unswizzled(tile, line, word)};
}

template <int kWords>
FN uint4* place_in(Tile<kWords> tile, int line, int word) {
  return from_line(tile, line, word).start;
}
template <int kLines>
FN uint4* place_in(Panels<kLines> tile, int line, int word) {
  return tile.start + unswizzled(tile, line, word ^ line % 8);
}

// The block fills kLines by kLength words. Whatever lies beyond `lines` or `words` is zero.
template <int kThreads, int kLines, int kLength, class Index, class Target, class Source>
FN void fill(Target tile, Source source, Index first_line, Index lines, Index first_word,
             Index words) {
#pragma unroll
  for (int first = 0; first < kLines * kLength; first += kThreads) {
    const unsigned place = first + threadIdx.x;
    if (first + kThreads > kLines * kLength && place >= kLines * kLength) break;
    const Index line = first_line + Index(place / kLength);
    const Index word = first_word + Index(place % kLength);
    uint4* to = place_in(tile, place / kLength, place % kLength);
    // Sizes are usually known, which spares the tests.
    const bool is_whole = lines % kLines == 0, has_line = is_whole || line < lines;
    const bool has_word = words % kLength == 0 || word < words;
    if (is_whole || first_line + first / kLength < lines) {
      put_word(to, source(has_line ? line : lines - 1, has_word ? word : words - 1),
               has_line && has_word);
    } else {
      *to = {};
    }
  }
}

// A warp's sums. Each lane holds two neighbours from every matrix of 8 by 8.
template <int kRows, int kColumns>
struct Sums {
  static constexpr int kCount = kRows * kColumns / 32;
  f32 at[kCount];
};
// Where a lane's i-th sum lies. A lane has one row in each band of 8.
template <int kRows, int kColumns>
FN int band_of(const Sums<kRows, kColumns>&, int i) {
  return i / (kColumns / 2) * 2 + i / 2 % 2;
}
template <int kRows, int kColumns>
FN int row_of(const Sums<kRows, kColumns>& sums, int i) {
  return band_of(sums, i) * 8 + lane_number() / 4;
}
template <int kRows, int kColumns>
FN int column_of(const Sums<kRows, kColumns>&, int i) {
  return i % (kColumns / 2) / 4 * 8 + lane_number() % 4 * 2 + i % 2;
}

// The 16 by 16 elements of a factor that start at `outer` and `depth`.
template <class T, int kWords>
FN uint4 fragment(Tile<kWords> tile, int outer, int depth) {
  const int lane = lane_number();
  return load_matrices<false>(from_line(tile, outer + lane % 16, depth / 8 + lane / 16).start);
}
template <class T, int kWords>
FN uint4 fragment(Transposed<kWords> tile, int outer, int depth) {
  const int lane = lane_number(), line = depth + lane / 16 * 8 + lane % 8;
  return load_matrices<true>(
      from_line(Tile<kWords>{tile.start}, line, outer / 8 + lane / 8 % 2).start);
}
template <class T, int kRows, int kColumns>
FN uint4 fragment(const Sums<kRows, kColumns>& sums, int outer, int depth) {
  const f32* x = sums.at + outer / 16 * (kColumns / 2) + depth / 2;
  return pack_word<T>(x[0], x[1], x[2], x[3], x[4], x[5], x[6], x[7]);
}

FN void multiply_add(f16, f32* sums, uint4 a, u32 b0, u32 b1) { multiply_add_f16(sums, a, b0, b1); }
FN void multiply_add(bf16, f32* sums, uint4 a, u32 b0, u32 b1) {
  multiply_add_bf16(sums, a, b0, b1);
}

// A warp adds a product to its sums, which are for these rows and columns of the two factors.
template <class T, int kDepth, int kRows, int kColumns, class Left, class Right>
FN void multiply(Sums<kRows, kColumns>& sums, const Left& left, Right right, int first_row = 0,
                 int first_column = 0) {
#pragma unroll
  for (int depth = 0; depth < kDepth; depth += 16) {
    uint4 a[kRows / 16];
#pragma unroll
    for (int i = 0; i < kRows / 16; ++i) a[i] = fragment<T>(left, first_row + 16 * i, depth);
#pragma unroll
    for (int column = 0; column < kColumns; column += 16) {
      const uint4 b = fragment<T>(right, first_column + column, depth);
#pragma unroll
      for (int i = 0; i < kRows / 16; ++i) {
        f32* place = sums.at + i * (kColumns / 2) + column / 2;
        multiply_add(T{}, place, a[i], b.x, b.z);
        multiply_add(T{}, place + 4, a[i], b.y, b.w);
      }
    }
  }
}

template <class... Operands>
FN void group_multiply_add(f16, Operands... operands) {
  group_multiply_add_f16(operands...);
}
template <class... Operands>
FN void group_multiply_add(bf16, Operands... operands) {
  group_multiply_add_bf16(operands...);
}

template <int kColumns>
FN void pin(Sums<16, kColumns>& sums) {
#pragma unroll
  for (f32& sum : sums.at) pin(sum);
}

// A warp group starts to multiply its 64 rows by all the columns. The sums are then that product.
template <class T, int kDepth, int kColumns>
FN void start_multiply(Sums<16, kColumns>& sums, Panels<64> left, Panels<kColumns> right) {
  publish_registers();
#pragma unroll
  for (int depth = 0; depth < kDepth; depth += 16) {
#pragma unroll
    for (int column = 0; column < kColumns; column += 64) {
      group_multiply_add(T{}, sums.at + column / 2, factor_at(left, 0, depth / 8),
                         factor_at(right, column, depth / 8), depth > 0);
    }
  }
  end_group_of_products();
}

// It starts to add up the lines of `right`, by these weights.
template <class T, int kDepth, int kColumns>
FN void start_multiply(Sums<16, kColumns>& sums, const Sums<16, kDepth>& weights,
                       Panels<kDepth> right) {
  uint4 a[kDepth / 16];
#pragma unroll
  for (int i = 0; i < kDepth / 16; ++i) pin(a[i] = fragment<T>(weights, 0, 16 * i));
  pin(sums);
  publish_registers();
#pragma unroll
  for (int i = 0; i < kDepth / 16; ++i) {
#pragma unroll
    for (int column = 0; column < kColumns; column += 64)
      group_multiply_add(T{}, sums.at + column / 2, a[i], factor_at(right, 16 * i, column / 8));
  }
  end_group_of_products();
}

template <class... Started>
FN void await_products(Started&... sums) {
  await_group();
  (pin(sums), ...);
}
