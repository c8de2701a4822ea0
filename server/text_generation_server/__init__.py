"""The model shards. `text_generation_server.grammar` is public; every other module is private.

This file imports nothing, so that `grammar` can be used without torch or gRPC.
"""
