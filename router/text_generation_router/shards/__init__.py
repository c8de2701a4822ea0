"""The router's gRPC side: its connections and calls to the shards."""
