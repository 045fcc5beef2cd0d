# What the scheduler and the compiler both need of a GPU. Only driver.h needs CUDA's headers.
sluice_library(gpu USES sluice_support)
