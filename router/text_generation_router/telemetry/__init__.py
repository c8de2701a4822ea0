"""What the router tells operators: metrics, a log line for each request, and traces."""
