/* Another release of cuBLAS, in which a matmul gives a status that tells it apart. */
int cublasSgemm_v2(void) { return 42; }
