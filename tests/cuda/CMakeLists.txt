if(SLUICE_HAVE_CUDA)
  sluice_test(cuda USES sluice_test_programs)
  sluice_embed(cuda_test emulation.hpp)
  set_target_properties(cuda_test PROPERTIES ENABLE_EXPORTS ON)  # For dlsym() to find the stand-ins.
endif()
