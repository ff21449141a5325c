"""The server's engine, behind `aps.server.Server`."""
