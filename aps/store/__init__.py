"""What a server holds, as a deterministic state machine with no I/O.

`store` applies the lead's events. A `table` takes each session's writes at its `cursor`, and keeps
its values in a `dense` shard. `rounds` and `accumulator` make it synchronous or bounded, and
`elastic` answers exchanges. A `cut` puts up a `fence`, and leaves a `mark`. `rulebook` knows the
rules by name, `sample` measures gradients, and `image` is a table as plain data. A move
fills a `staging` store, and a `cutover` says where that is to go on from.
"""
