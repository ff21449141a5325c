"""What a server holds, as a deterministic state machine with no I/O.

`store` applies the lead's events, `dense` is one table's shard, `cursor` is one session's
place in its writes to a shard, and `rulebook` knows the rules by name.
"""
