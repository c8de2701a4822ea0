"""Grammars inside vLLM; see docs/vllm.md.

`v1` and `v2` hold a logits processor for each of its model runners, `middleware` a guard for both, and
`backend` a structured-output backend. None is imported here, because a release of vLLM may have only one
of the runners.
"""
