#pragma once

// Compiles a numeric kernel, with all that it calls, once more for AVX2, chosen at load time.
#if defined(__x86_64__) && !defined(__clang__) && !defined(__SANITIZE_THREAD__)
#define SLUICE_VECTORIZED __attribute__((target_clones("arch=x86-64-v3", "default"), flatten))
#else
#define SLUICE_VECTORIZED
#endif
