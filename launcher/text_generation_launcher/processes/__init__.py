"""Starts the router and the shards as child processes, and supervises them."""
