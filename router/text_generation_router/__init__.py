"""The router: HTTP in, tokens out. It holds no tensor. Every module here is private."""
