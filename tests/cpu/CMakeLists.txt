find_package(OpenMP REQUIRED COMPONENTS CXX)
sluice_test(cpu USES sluice_test_programs OpenMP::OpenMP_CXX)
