"""The arithmetic of a pass, with a backend each for torch, the native CPU kernels and Triton."""
