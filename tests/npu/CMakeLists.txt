sluice_test(npu USES sluice_npu sluice_cmdq_checker)
