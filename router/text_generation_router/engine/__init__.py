"""Runs requests on the shards, step by step, and replays them when the shards restart."""
