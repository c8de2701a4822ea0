"""The model shards. `grammar` and the modules of `integrations` are public, as far as `__all__` goes.

Every other module is private. This file imports nothing, so that `grammar` can be used without torch or gRPC.
"""
