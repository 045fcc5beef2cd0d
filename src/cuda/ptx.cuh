// The instructions that CUDA C++ has no name for without a header. The emulator in tests/cuda
// stands in for this file alone.

#define FN static __device__ __forceinline__
#define INLINE __attribute__((always_inline))

// Two floats, rounded to 16 bits each.
FN unsigned pack_f16(float low, float high) {
  unsigned pair;
#if __CUDA_ARCH__ >= 800
  asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
#else
  asm("{.reg .b16 a, b; cvt.rn.f16.f32 a, %1; cvt.rn.f16.f32 b, %2; mov.b32 %0, {a, b};}"
      : "=r"(pair)
      : "f"(low), "f"(high));
#endif
  return pair;
}

FN unsigned pack_bf16(float low, float high) {
#if __CUDA_ARCH__ >= 800
  unsigned pair;
  asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  return pair;
#else
  const auto rounded = [](float x) {
    const unsigned bits = __float_as_uint(x);
    return x != x ? 0x7fffu : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  };
  return rounded(low) | rounded(high) << 16;
#endif
}

FN float unpack_f16(unsigned short bits) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
  return x;
}

FN float max_or_nan(float a, float b) {
#if __CUDA_ARCH__ >= 800
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
#else
  return a > b || a != a ? a : b;
#endif
}

// These two are good to two ulps.
FN float approximate_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

FN float approximate_quotient(float a, float b) {
  asm("div.full.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// With no flag it is an assertion, as in PyTorch, after which the context is of no more use.
FN void report_bad_index(int* flag) {
  assert(flag && "index out of range");
  *flag = 1;
}

FN uint4* dynamic_shared_memory() {
  extern __shared__ __align__(1024) uint4 words[];
  return words;
}

// From here on, compute capability 8.0 is needed.
FN unsigned shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// Starts a copy of 16 bytes, or of zeros, into shared memory. It passes through no register.
FN void start_copy(uint4* to, const void* from, bool wanted = true) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from),
               "r"(wanted ? 16 : 0)
               : "memory");
}
FN void await_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }
FN void end_group_of_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int kGroupsLeft>
FN void await_copies_but() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kGroupsLeft) : "memory");
}

// A warp loads four matrices of 8 by 8 halves. Lane i names row i % 8 of matrix i / 8, and gets
// from each matrix, or from its transpose, pair i % 4 of row i / 4.
template <bool kTransposed>
FN uint4 load_matrices(const void* row) {
  uint4 x;
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(x.x), "=r"(x.y), "=r"(x.z), "=r"(x.w)
                 : "r"(shared_address(row))
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(x.x), "=r"(x.y), "=r"(x.z), "=r"(x.w)
                 : "r"(shared_address(row))
                 : "memory");
  }
  return x;
}

// A warp adds a [16 by 16] times the transpose of b [8 by 16] to `sums` [16 by 8]. Each is made of
// matrices of 8 by 8, down and then across, which lie in the lanes as above.
#define MULTIPLY_ADD(type)                                                              \
  FN void multiply_add_##type(float* sums, uint4 a, unsigned b0, unsigned b1) {         \
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." #type "." #type               \
                 ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
                 : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
                 : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));           \
  }
MULTIPLY_ADD(f16)
MULTIPLY_ADD(bf16)

// Only 9.0 has these. Four warps multiply 64 rows by 64 columns over a depth of 16, in the
// background. Each warp's sums are its 16 rows, as above. A factor in shared memory is part of a
// panel of tiles.cuh, from where its first word would be with no swizzle.
struct Factor {
  const uint4* tile;
  int word;
};
FN unsigned long long describe_factor(Factor factor) {
  constexpr unsigned long long kEightLines = 1024 >> 4, kSwizzle128 = 1;
  const unsigned start = (shared_address(factor.tile) >> 4 & 0x3fff) + (kEightLines << 16);
  return (start + factor.word) | kEightLines << 32 | kSwizzle128 << 62;
}
#define FOUR_SUMS(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define GROUP_MULTIPLY(type, factors, ...)                                                     \
  asm volatile(                                                                                \
      "{.reg .pred adds; setp.ne.b32 adds, %32, 0;"                                            \
      "wgmma.mma_async.sync.aligned.m64n64k16.f32." #type "." #type                            \
      " {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17,"      \
      " %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31}, " factors ";}"  \
      : FOUR_SUMS(0), FOUR_SUMS(4), FOUR_SUMS(8), FOUR_SUMS(12), FOUR_SUMS(16), FOUR_SUMS(20), \
        FOUR_SUMS(24), FOUR_SUMS(28)                                                           \
      : __VA_ARGS__                                                                            \
      : "memory")
// The lines of both factors run along the depth. Or `a` is a fragment, and those of `b` run across.
#define GROUP_MULTIPLY_ADD(type)                                                                 \
  FN void group_multiply_add_##type(float* sums, Factor a, Factor b, int adds) {                 \
    GROUP_MULTIPLY(type, "%33, %34, adds, 1, 1, 0, 0", "r"(adds), "l"(describe_factor(a)),       \
                   "l"(describe_factor(b)));                                                     \
  }                                                                                              \
  FN void group_multiply_add_##type(float* sums, uint4 a, Factor b) {                            \
    GROUP_MULTIPLY(type, "{%33, %34, %35, %36}, %37, adds, 1, 1, 1", "r"(1), "r"(a.x), "r"(a.y), \
                   "r"(a.z), "r"(a.w), "l"(describe_factor(b)));                                 \
  }
GROUP_MULTIPLY_ADD(f16)
GROUP_MULTIPLY_ADD(bf16)

// They see registers only after the first, and shared memory only after the second and a barrier.
FN void publish_registers() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
FN void publish_shared_memory() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
FN void end_group_of_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
FN void await_group() { asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory"); }
// The compiler moves no work on the value across this.
FN void pin(float& x) { asm volatile("" : "+f"(x)::"memory"); }
FN void pin(uint4& x) { asm volatile("" : "+r"(x.x), "+r"(x.y), "+r"(x.z), "+r"(x.w)::"memory"); }

#if __CUDA_ARCH__ >= 900
// Waits until the kernel before this one has ended, and lets the next one's blocks start and wait
// likewise. It gives true: only a branch keeps the compiler from moving read-only loads above it.
FN bool await_last_kernel() {
  unsigned ended;
  asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents; mov.u32 %0, 1;"
               : "=r"(ended)
               :
               : "memory");
  return ended;
}

// The arrival must release: a relaxed one may overtake a read from another block, which then ends.
FN void sync_cluster() {
  asm volatile("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;" ::: "memory");
}

// The same place in the shared memory of another block of this cluster.
template <class T>
FN T* in_block(T* shared, unsigned rank) {
  asm("mapa.u64 %0, %0, %1;" : "+l"(shared) : "r"(rank));
  return shared;
}
#else
FN bool await_last_kernel() { return true; }
FN void sync_cluster() {}
template <class T>
FN T* in_block(T* shared, unsigned) {
  return shared;
}
#endif
