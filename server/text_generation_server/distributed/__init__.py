"""Tensor parallelism: how the ranks find each other, split a model's tensors and add up their parts."""
