"""`text-generation-server triton`: writes a model repository for Triton Inference Server. See docs/triton.md.

`_front`, `_bls`, `_relay` and what they import are copied into the repository and run inside Triton. So they
use only the standard library, NumPy and relative imports.
"""
