sluice_test(npu USES sluice_npu)
