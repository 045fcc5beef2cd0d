sluice_library(runtime USES sluice_loop)
sluice_embed(sluice_runtime types.hpp ops.hpp)
