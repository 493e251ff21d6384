// The CUDA back end itself, built for the emulator.
#include "kernels/cuda.cu"  // NOLINT(bugprone-suspicious-include)
