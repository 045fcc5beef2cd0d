# OpenMP's pool is also PyTorch's and oneDNN's, so kernels don't compete with their idle threads.
find_package(OpenMP REQUIRED COMPONENTS CXX)

# oneDNN's own CMake package would also want OpenCL's headers.
find_library(ONEDNN_LIBRARY dnnl)
find_path(ONEDNN_INCLUDE_DIR oneapi/dnnl/dnnl.hpp)
file(GLOB sources CONFIGURE_DEPENDS *.cpp direct/*.cpp)
if(SLUICE_ONEDNN AND ONEDNN_LIBRARY AND ONEDNN_INCLUDE_DIR)
  file(GLOB onednn_sources CONFIGURE_DEPENDS onednn/*.cpp)
  list(FILTER onednn_sources EXCLUDE REGEX "_stub\\.cpp$")
  sluice_library(cpu SOURCES ${sources} ${onednn_sources} USES sluice_runtime ${ONEDNN_LIBRARY})
  target_include_directories(sluice_cpu SYSTEM PRIVATE ${ONEDNN_INCLUDE_DIR})
else()
  message(STATUS "Building without oneDNN")
  sluice_library(cpu SOURCES ${sources} onednn/library_stub.cpp USES sluice_runtime)
endif()
target_link_libraries(sluice_cpu PRIVATE OpenMP::OpenMP_CXX)
set_source_files_properties(direct/tiles.cpp onednn/byte_product.cpp onednn/packed_matmul.cpp
                            PROPERTIES COMPILE_OPTIONS "-O2;-ffp-contract=fast")
sluice_embed(sluice_cpu prelude.hpp attention.hpp)
