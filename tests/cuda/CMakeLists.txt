if(SLUICE_HAVE_CUDA)
  sluice_test(cuda USES sluice_test_programs)
  sluice_embed(cuda_test emulation.hpp)
endif()
