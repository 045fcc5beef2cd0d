sluice_test(cpu USES sluice_test_programs)
