# OpenMP's pool is also PyTorch's and oneDNN's, so kernels don't compete with their idle threads.
find_package(OpenMP REQUIRED COMPONENTS CXX)

sluice_library(cpu USES sluice_runtime)
target_link_libraries(sluice_cpu PRIVATE OpenMP::OpenMP_CXX)
sluice_embed(sluice_cpu prelude.hpp)
