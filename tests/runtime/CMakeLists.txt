sluice_test(runtime USES sluice_pipeline)
