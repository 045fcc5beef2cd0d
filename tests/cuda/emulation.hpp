// CUDA's built-ins and src/cuda/ptx.cuh for the host compiler. A block is an OS thread, and each of
// its threads a fiber that yields at every barrier. The other half is in codegen_test.cpp.

#include <math.h>
#include <string.h>

#define FN static inline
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
};
static thread_local Block* block_state;
#define threadIdx (block_state->thread)
#define blockIdx (block_state->index)

// Over-aligned, so that the sanitizer catches a wide access to a bad address.
struct alignas(8) uint2 { unsigned x, y; };
struct alignas(16) uint4 { unsigned x, y, z, w; };

FN void __syncthreads() { block_state->yield(); }

template <class T>
FN T __shfl_xor_sync(unsigned, T x, int offset) {
  __shared__ T offered[1024];
  offered[threadIdx.x] = x;
  __syncthreads();
  x = offered[threadIdx.x ^ offset];
  __syncthreads();
  return x;
}

FN bool await_last_kernel() { return true; }
FN void start_copy(uint4* to, const void* from) { *to = *(const uint4*)from; }
FN void await_copies() {}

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

FN void report_bad_index() { block_state->failed = true; }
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

template <class... Parameters>
FN void run_thread(void (*kernel)(Parameters...), Block* block, const long long* arguments) {
  block_state = block;
  if (threadIdx.x == 0) block->shared_bases[block->rank] = (char*)&block_state;
  struct InOrder {
    InOrder(void (*kernel)(Parameters...), Parameters... values) { kernel(values...); }
  };
  InOrder{kernel, Parameters(*arguments++)...};
}
