"""The HTTP server, whatever the route: connections, access, admission and bodies."""
