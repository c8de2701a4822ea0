"""One server on several machines: shards that torchrun starts, and a router that reaches them over TCP."""
