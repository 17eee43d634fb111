// The product's kernels, compiled for the host.
#include "kernels/device/kernels.cu"  // NOLINT(bugprone-suspicious-include)
