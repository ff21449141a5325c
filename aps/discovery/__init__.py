"""Where a job's servers are.

`gateway` speaks to etcd, and `registry` follows a job's `records` there. `placement` pairs shards
with backups. `directory` is all that a client sees, whether its address is etcd's or a list.
"""
