"""One rank's process: start-up, the gRPC service, and what it does with each step."""
