sluice_test(support USES sluice_support sluice_yaml)
