"""A server's role, kept in step with its job's records in etcd.

Three rules make a failover safe, and each change of a record is a compare-and-swap:

- While the primary may be alive, only the listed backup may promote itself.
- A primary answers alone only once it has had its backup struck from the record, or the backup
  has said that it is exiting.
- A primary with no backup is replaced only when it is known to be dead.

etcd may also lose its keys, or come back with old ones. So a fourth rule stands above those: no
server gives up a shard on the record's word alone, but only to a later holder of the same shard.

Every decision is made afresh from the records, so a call whose answer is lost does no harm.
The rules are pure functions from a `view` to one of the `actions`: `tenure.py` for a primary, and
`candidacy.py` for any other server. `election.py` and `presence.py` do the I/O.
"""
