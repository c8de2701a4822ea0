"""The fused backend: the Llama family on the C++ kernels."""
