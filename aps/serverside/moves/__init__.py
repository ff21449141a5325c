"""Changing which server holds what, while the job runs.

Every server tells the lead its `vitals`, with what its `link_meter` says. The lead keeps
those in a `pool`. Its `balancer` acts on its `plans`, and its `mover` takes the servers through
these steps:

1. `Stage`: each server checks its memory, and makes empty shards for the new placement.
2. `CopyRows`: each fetches its new rows while the job trains, and then those that have changed.
3. The lead cuts every table, and freezes the job. Writes wait in their callers' buffers.
4. `Progress`: each old shard says where its writes and rounds are.
5. `Finish`: each server fetches its dense ranges, and the last rows that changed.
6. The lead's `Moved` event has every server swap its shards for the new ones.

Until step 6 the old shards are whole, so any fault before it leaves the old placement. A server's
part is in `receiver` and `source`. The lead has `links` measured, sees to a lent server's
`protection`, and watches for `losses`.
"""
