"""Frames over sockets.

`tcp` is one connection and `dial` opens one. `lasting` reconnects, and `channel` adds requests.
"""
