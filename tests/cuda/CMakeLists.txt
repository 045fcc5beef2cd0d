if(SLUICE_HAVE_CUDA)
  sluice_test(cuda USES sluice_test_programs)
  sluice_embed(cuda_test emulation.hpp)
  set_target_properties(cuda_test PROPERTIES ENABLE_EXPORTS ON)  # For dlsym() to find the stand-ins.

  add_executable(emulate emulate.cpp ../graph/parser.cpp)
  target_link_libraries(emulate PRIVATE sluice_pipeline GTest::gtest)
  target_compile_options(emulate PRIVATE -O0)
  sluice_embed(emulate emulation.hpp)
endif()
