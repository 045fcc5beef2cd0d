# The code generators' tests share these.
add_library(sluice_test_programs STATIC programs.cpp)
target_link_libraries(sluice_test_programs PUBLIC sluice_pipeline GTest::gtest)
target_include_directories(sluice_test_programs PUBLIC .)
target_compile_options(sluice_test_programs PRIVATE -O0)

sluice_test(loop USES sluice_pipeline)
