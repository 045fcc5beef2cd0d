sluice_test(support USES sluice_support)
