"""What the launcher, the router and the shards say to each other. Every module here is private."""

# The router bounds what clients send, and a tokenizer alone can exceed gRPC's default of 4 MB.
GRPC_OPTIONS = [("grpc.max_receive_message_length", -1), ("grpc.max_send_message_length", -1)]

# Prepare calls that may be slow, and so may be under way, at once. Each takes a thread of rank 0.
MAX_PREPARING = 64
SPARE_PREPARING = 8  # beyond those, for callers who have few under way
