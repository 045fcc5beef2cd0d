sluice_library(cmdq_reports USES sluice_cmdq_simulator)
sluice_embed(sluice_cmdq_reports report.html report.js)
