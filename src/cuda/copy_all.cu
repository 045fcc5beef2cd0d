// Many copies in one launch: row y of the grid makes copy y.

struct Copies {
  struct {
    char* to;
    const char* from;
    u64 bytes;
  } items[128];
};

extern "C" __global__ void sluice_copy_all(const __grid_constant__ Copies copies) {
  const auto [to, from, bytes] = copies.items[blockIdx.y];
  const u64 first = u64(blockIdx.x) * blockDim.x + threadIdx.x;
  const u64 step = u64(gridDim.x) * blockDim.x;
  const u64 words = (u64(to) | u64(from)) % 16 == 0 ? bytes / 16 : 0;
  for (u64 i = first; i < words; i += step) {
    reinterpret_cast<uint4*>(to)[i] = reinterpret_cast<const uint4*>(from)[i];
  }
  for (u64 i = 16 * words + first; i < bytes; i += step) to[i] = from[i];
}
