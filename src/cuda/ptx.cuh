// The instructions that CUDA C++ has no name for without a header. The emulator in tests/cuda
// stands in for this file alone.

#define FN static __device__ __forceinline__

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

// As in PyTorch, the error shows at the next synchronisation.
FN void report_bad_index() { assert(!"index out of range"); }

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

// Starts a copy of 16 bytes into shared memory, which passes through no register.
FN void start_copy(uint4* to, const void* from) {
  asm volatile(
      "cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(unsigned(__cvta_generic_to_shared(to))),
      "l"(from)
      : "memory");
}
FN void await_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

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
