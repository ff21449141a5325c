"""What a server holds, as a deterministic state machine with no I/O.

`store` applies the lead's events. A `table` takes each session's writes at its `cursor`, and keeps
its values in a `dense` shard. `rounds` and `accumulator` make it synchronous or bounded, `elastic`
answers exchanges, and `fence` cuts it. `rulebook` knows the rules by name, and `sample` measures
gradients.
"""
