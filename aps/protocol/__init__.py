"""The wire format of docs/internals/protocol.md, with no I/O.

`frames` carry blocks, `messages` are for control, and `reports` are for those who watch.
"""
