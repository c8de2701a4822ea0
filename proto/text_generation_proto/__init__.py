"""What the launcher, the router and the shards say to each other. Every module here is private."""
