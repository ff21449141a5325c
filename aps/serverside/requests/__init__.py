"""What a primary does for each request, by subject. `Primary._route` says which goes where.

Requests about membership, barriers, orders, snapshots and checkpoints go to `control/`.
"""
