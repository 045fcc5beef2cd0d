// CUDA's built-ins and src/cuda/ptx.cuh for the host compiler. A block is an OS thread, and each of
// its threads a fiber that yields wherever it meets others. The other half is in emulated_gpu.h.

#include <math.h>
#include <string.h>

#define FN static inline
#define INLINE
#define __global__
#define __shared__ static thread_local
#define __launch_bounds__(...)
#define __cluster_dims__(...)

struct Dim { unsigned x; };
struct Block {
  Dim thread, index;
  void (*yield)();
  void (*wait_for_cluster)();
  char** shared_bases;  // By rank in the cluster.
  unsigned rank;
  bool failed;
  bool is_at_barrier;
  void* dynamic_shared;
};
static thread_local Block* block_state;
#define threadIdx (block_state->thread)
#define blockIdx (block_state->index)

// Over-aligned, so that the sanitizer catches a wide access to a bad address.
struct alignas(8) uint2 { unsigned x, y; };
struct alignas(16) uint4 { unsigned x, y, z, w; };

FN void __syncthreads() {
  block_state->is_at_barrier = true;
  block_state->yield();
}

// What each lane of the warp offers. It lasts until the second exchange after this one.
template <class T>
FN const T* exchange(const T& x) {
  __shared__ T offered[2][1024];
  __shared__ bool turns[1024];
  T* all = offered[turns[threadIdx.x] ^= true];
  all[threadIdx.x] = x;
  block_state->yield();
  return all + threadIdx.x / 32 * 32;
}

template <class T>
FN T __shfl_xor_sync(unsigned, T x, int offset) {
  return exchange(x)[threadIdx.x % 32 ^ offset];
}

FN unsigned __ballot_sync(unsigned, bool vote) {
  const bool* votes = exchange(vote);
  unsigned bits = 0;
  for (int lane = 0; lane < 32; ++lane) bits |= unsigned(votes[lane]) << lane;
  return bits;
}
FN int __ffs(unsigned bits) { return __builtin_ffs(bits); }

FN bool await_last_kernel() { return true; }
FN uint4* dynamic_shared_memory() { return (uint4*)block_state->dynamic_shared; }

// A copy spoils its target at once, and arrives only when it is awaited.
struct Copies {
  struct { uint4 *to, word; int group; } pending[256];
  int count, groups;
};
FN Copies& own_copies() {
  __shared__ Copies copies[256];  // No kernel that copies has more threads.
  return copies[threadIdx.x];
}
FN void start_copy(uint4* to, const void* from, bool wanted = true) {
  Copies& own = own_copies();
  if (own.count == 256) __builtin_trap();
  own.pending[own.count++] = {to, wanted ? *(const uint4*)from : uint4{}, own.groups};
  *to = {~0u, ~0u, ~0u, ~0u};
}
FN void end_group_of_copies() { ++own_copies().groups; }
template <int kGroupsLeft>
FN void await_copies_but() {
  Copies& own = own_copies();
  int left = 0;
  for (int i = 0; i < own.count; ++i) {
    if (own.pending[i].group < own.groups - kGroupsLeft) *own.pending[i].to = own.pending[i].word;
    else own.pending[left++] = own.pending[i];
  }
  own.count = left;
}
FN void await_copies() {
  end_group_of_copies();
  await_copies_but<0>();
}

template <bool kTransposed>
FN uint4 load_matrices(const void* row) {
  struct Row { unsigned short halves[8]; };
  const Row* rows = exchange(__builtin_bit_cast(Row, *(const uint4*)row));
  const int line = threadIdx.x % 32 / 4, first = threadIdx.x % 4 * 2;
  const auto pair = [&](int matrix) {
    const Row* m = rows + 8 * matrix;
    return kTransposed ? m[first].halves[line] | unsigned(m[first + 1].halves[line]) << 16
                       : m[line].halves[first] | unsigned(m[line].halves[first + 1]) << 16;
  };
  return {pair(0), pair(1), pair(2), pair(3)};
}

FN void sync_cluster() {
  __syncthreads();
  if (threadIdx.x == 0) block_state->wait_for_cluster();
  __syncthreads();
}

template <class T>
FN T* in_block(T* shared, unsigned rank) {
  return (T*)(block_state->shared_bases[rank] + ((char*)shared - (char*)&block_state));
}

template <class T> FN void atomicAdd(T* to, T x) { *to += x; }
template <class T>
FN T atomicCAS(T* to, T expected, T x) {
  const T seen = *to;
  if (seen == expected) *to = x;
  return seen;
}

FN void report_bad_index(int*) { block_state->failed = true; }
FN double rsqrt(double x) { return 1 / sqrt(x); }
FN float rsqrtf(float x) { return 1 / sqrtf(x); }
FN float __fdividef(float a, float b) { return a / b; }
FN float approximate_quotient(float a, float b) { return a * (1 / b); }
FN float approximate_exp2(float x) { return exp2f(x); }
FN float max_or_nan(float a, float b) { return a > b || a != a ? a : b; }

FN unsigned f16_bits(float x) { return __builtin_bit_cast(unsigned short, _Float16(x)); }
FN unsigned bf16_bits(float x) {
  const unsigned bits = __builtin_bit_cast(unsigned, x);
  return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
FN unsigned pack_f16(float low, float high) { return f16_bits(low) | f16_bits(high) << 16; }
FN unsigned pack_bf16(float low, float high) { return bf16_bits(low) | bf16_bits(high) << 16; }
FN float unpack_f16(unsigned short bits) { return __builtin_bit_cast(_Float16, bits); }

static constexpr auto widen_f16 = [](unsigned bits) { return unpack_f16(bits); };
static constexpr auto widen_bf16 = [](unsigned bits) { return __builtin_bit_cast(float, bits << 16); };

// The fragments of mma.m16n8k16, as the PTX manual lays them out.
template <class Widen>
FN void multiply_add_halves(float* sums, uint4 a, unsigned b0, unsigned b1, Widen widen) {
  struct Fragments { float a[8], b[4]; } own;
  const unsigned pairs[] = {a.x, a.y, a.z, a.w, b0, b1};
  for (int i = 0; i < 12; ++i) (i < 8 ? own.a[i] : own.b[i - 8]) = widen(pairs[i / 2] >> i % 2 * 16);
  const Fragments* lanes = exchange(own);
  for (int i = 0; i < 4; ++i) {
    const int row = threadIdx.x % 32 / 4 + i / 2 * 8, column = threadIdx.x % 4 * 2 + i % 2;
    for (int k = 0; k < 16; ++k) {
      sums[i] += lanes[row % 8 * 4 + k % 8 / 2].a[k / 8 * 4 + row / 8 * 2 + k % 2] *
                 lanes[column * 4 + k % 8 / 2].b[k / 8 * 2 + k % 2];
    }
  }
}
FN void multiply_add_f16(float* sums, uint4 a, unsigned b0, unsigned b1) {
  multiply_add_halves(sums, a, b0, b1, widen_f16);
}
FN void multiply_add_bf16(float* sums, uint4 a, unsigned b0, unsigned b1) {
  multiply_add_halves(sums, a, b0, b1, widen_bf16);
}

// wgmma.m64n64k16 with a swizzle of 128 bytes, as the PTX manual has it.
struct Factor { const uint4* tile; int word; };
FN unsigned swizzled_half(Factor factor, int line, int place) {
  const long word = factor.tile + factor.word - dynamic_shared_memory() + line * 8 + place / 8;
  unsigned short bits;
  memcpy(&bits, (char*)&dynamic_shared_memory()[word ^ (word >> 3 & 7)] + place % 8 * 2, 2);
  return bits;
}
template <class Widen>
FN void group_multiply_add_halves(float* sums, Factor a, Factor b, int adds, Widen widen) {
  for (int i = 0; i < 32; ++i) {
    const int row = threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4 + i / 2 % 2 * 8;
    const int column = i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2;
    if (!adds) sums[i] = 0;
    for (int k = 0; k < 16; ++k)
      sums[i] += widen(swizzled_half(a, row, k)) * widen(swizzled_half(b, column, k));
  }
}
template <class Widen>
FN void group_multiply_add_halves(float* sums, uint4 a, Factor b, Widen widen) {
  for (int first = 0; first < 64; first += 8) {
    const auto pair = [&](int depth) {
      const int k = depth + threadIdx.x % 4 * 2, column = first + threadIdx.x % 32 / 4;
      return swizzled_half(b, k, column) | swizzled_half(b, k + 1, column) << 16;
    };
    multiply_add_halves(sums + first / 2, a, pair(0), pair(8), widen);
  }
}
template <class... Operands> FN void group_multiply_add_f16(Operands... x) { group_multiply_add_halves(x..., widen_f16); }
template <class... Operands> FN void group_multiply_add_bf16(Operands... x) { group_multiply_add_halves(x..., widen_bf16); }
FN void publish_registers() {}
FN void publish_shared_memory() {}
FN void end_group_of_products() {}
FN void await_group() {}
template <class T> FN void pin(T&) {}

template <class... Parameters>
FN void run_thread(void (*kernel)(Parameters...), Block* block, const long long* arguments) {
  block_state = block;
  if (threadIdx.x == 0) block->shared_bases[block->rank] = (char*)&block_state;
  struct InOrder {
    InOrder(void (*kernel)(Parameters...), Parameters... values) { kernel(values...); }
  };
  InOrder{kernel, Parameters(*arguments++)...};
}
