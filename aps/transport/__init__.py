"""Frames over sockets.

`tcp` is one connection, with `tls` under it and perhaps a `gate` before it. `dial` opens one, and
`listener` accepts them. `lasting` reconnects, and `channel` adds requests.
"""
