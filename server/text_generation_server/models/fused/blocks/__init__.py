"""What a sublayer may compute. Each block knows its tensors, how ranks share them, and its kernels."""
