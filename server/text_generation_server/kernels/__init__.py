"""The C++ kernels for the CPU, and the buffers and weight layout that they expect."""

from text_generation_server.kernels._native import BLOCK_TOKENS, Program, Runtime, available_isas, head_words

__all__ = ["BLOCK_TOKENS", "Program", "Runtime", "available_isas", "head_words"]
