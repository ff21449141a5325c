"""The lead's decisions, as a deterministic state machine with no I/O.

`lead` takes requests and the passing of time, and gives answers and numbered events. `group`
ranks workers and holds their barriers, `catalog` elects each table's initialiser, `cuts` runs
snapshots, `saves` checkpoints and `moves` changes of placement, `controller` hands out batches, and
`waits` says who is waiting for whom. `image` is all that as plain data. `shares` works out how much
each server should hold.
"""
