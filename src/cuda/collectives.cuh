// What the threads of a kernel do together, and their wide accesses. It follows runtime/ops.hpp.

// Some bytes that move in one instruction.
template <int kBytes>
struct Word {
  using type = uint4;
};
template <>
struct Word<8> {
  using type = uint2;
};
template <>
struct Word<4> {
  using type = u32;
};
template <>
struct Word<2> {
  using type = u16;
};

template <class T, int kCount>
struct Array {
  T items[kCount];
};
template <class S, int kLanes>
using Words = Array<typename Word<sizeof(S) * kLanes>::type, (sizeof(S) * kLanes + 15) / 16>;
// Whether a value in a register is wider than its element, as those of the 16-bit floats are.
template <class T, class S>
constexpr bool kIsPacked = sizeof(T) != sizeof(S);

template <class T, class S, int kLanes>
FN void load_lanes(T (&lanes)[kLanes], const S* from, bool wanted = true) {
  Words<S, kLanes> words = {};
  if (wanted) words = *reinterpret_cast<const Words<S, kLanes>*>(from);
  if constexpr (kIsPacked<T, S>) {
    const auto pairs = bit_cast<Array<u32, kLanes / 2>>(words);
#pragma unroll
    for (int i = 0; i < kLanes / 2; ++i) {
      lanes[2 * i] = widen(S{u16(pairs.items[i])});
      lanes[2 * i + 1] = high_half(S{}, pairs.items[i]);
    }
  } else {
    const auto elements = bit_cast<Array<S, kLanes>>(words);
#pragma unroll
    for (int i = 0; i < kLanes; ++i) lanes[i] = load(elements.items + i);
  }
}

template <class T, class S, int kLanes>
FN void store_lanes(S* to, const T (&lanes)[kLanes], bool wanted = true) {
  Words<S, kLanes> words;
  if constexpr (kIsPacked<T, S>) {
    Array<u32, kLanes / 2> pairs;
#pragma unroll
    for (int i = 0; i < kLanes / 2; ++i) pairs.items[i] = pack(S{}, lanes[2 * i], lanes[2 * i + 1]);
    words = bit_cast<Words<S, kLanes>>(pairs);
  } else {
    Array<S, kLanes> elements;
#pragma unroll
    for (int i = 0; i < kLanes; ++i) store(elements.items + i, lanes[i]);
    words = bit_cast<Words<S, kLanes>>(elements);
  }
  if (wanted) *reinterpret_cast<Words<S, kLanes>*>(to) = words;
}

template <class T, class S, int kLanes>
FN void store_lanes(S* to, const T (&lanes)[kLanes], const bool (&wanted)[kLanes]) {
  bool all = true;
#pragma unroll
  for (int i = 0; i < kLanes; ++i) all &= wanted[i];
  if (all) return store_lanes(to, lanes);
#pragma unroll
  for (int i = 0; i < kLanes; ++i) {
    if (wanted[i]) store(to + i, lanes[i]);
  }
}

#define FOLD(op)            \
  struct fold_##op {        \
    template <class T>      \
    FN T join(T a, T b) {   \
      return op_##op(a, b); \
    }                       \
  };
FOLD(add)
FOLD(mul)
FOLD(maximum)
FOLD(minimum)

// Joins x over groups of kCount threads that lie kStride apart, and gives each the same result.
template <class Fold, int kThreads, int kStride, int kCount, class T>
FN T join_threads(T x) {
  constexpr int kSpan = kStride * kCount;
#pragma unroll
  for (int offset = kStride; offset < kSpan && offset < 32; offset *= 2) {
    x = Fold::join(x, T(__shfl_xor_sync(~0u, x, offset)));
  }
  if constexpr (kSpan > 32 && kCount > 1) {
    constexpr int kStep = kStride > 32 ? kStride : 32;
    __shared__ T parts[kThreads];
    __syncthreads();  // An earlier call may still be reading them.
    parts[threadIdx.x] = x;
    __syncthreads();
    const T* part = parts + threadIdx.x / kSpan * kSpan + threadIdx.x % kStep;
    x = part[0];
#pragma unroll
    for (int i = kStep; i < kSpan; i += kStep) x = Fold::join(x, part[i]);
  }
  return x;
}

// Joins x, which is the same in all threads of a block, over the blocks of a cluster. Each call in
// a kernel has a slot of its own; they count down to 0.
template <class Fold, int kBlocks, int kJoinsLeft, class T>
FN T join_cluster(T x) {
  __shared__ T part;
  if (threadIdx.x == 0) part = x;
  sync_cluster();
  x = *in_block(&part, threadIdx.x % kBlocks);
  if (kJoinsLeft == 0) sync_cluster();  // No block may end while another reads from it.
  return join_threads<Fold, 32, 1, kBlocks>(x);
}

// The running fold of x along groups of kCount neighbouring threads, after `carry`, which then
// takes in the whole group.
template <class Fold, int kThreads, int kCount, class T>
FN T scan_threads(T x, T& carry) {
  __shared__ T parts[kThreads];
  const int place = threadIdx.x % kCount;
  for (int offset = 1;; offset *= 2) {
    __syncthreads();
    parts[threadIdx.x] = x;
    __syncthreads();
    if (offset == kCount) break;
    if (place >= offset) x = Fold::join(parts[threadIdx.x - offset], x);
  }
  x = Fold::join(carry, x);
  carry = Fold::join(carry, parts[threadIdx.x - place + kCount - 1]);
  return x;
}

// Elements of less than four bytes are swapped along with their neighbours.
template <class Fold, class S, class T>
FN void join_atomically(Fold, S* to, T x) {
  using Unit = Bits<S>;
  using Elements = Array<S, sizeof(Unit) / sizeof(S)>;
  const int place = u64(to) % sizeof(Unit) / sizeof(S);
  Unit* unit = reinterpret_cast<Unit*>(to - place);
  for (Unit seen = *unit, expected = ~seen; seen != expected;) {
    expected = seen;
    Elements elements = bit_cast<Elements>(expected);
    store(elements.items + place, Fold::join(load(elements.items + place), x));
    seen = atomicCAS(unit, expected, bit_cast<Unit>(elements));
  }
}
FN void join_atomically(fold_add, f32* to, f32 x) { atomicAdd(to, x); }
FN void join_atomically(fold_add, f64* to, f64 x) { atomicAdd(to, x); }
FN void join_atomically(fold_add, i32* to, i32 x) { atomicAdd(to, x); }
FN void join_atomically(fold_add, i64* to, i64 x) { atomicAdd(reinterpret_cast<u64*>(to), u64(x)); }
