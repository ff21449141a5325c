"""Checkpoints on disk. docs/reference/checkpoints.md has the format.

A `folder` holds each one's `manifest` and its `shardfile`s. A server's `saver` writes its part, and
its `restorer` reads one. `export` makes a model of them.
"""
