sluice_test(cmdq USES sluice_cmdq)
