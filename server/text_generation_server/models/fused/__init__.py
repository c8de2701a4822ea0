"""The fused backend: one forward pass on the C++ kernels, driven by a description of each layer."""
