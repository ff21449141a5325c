"""The lead's decisions, as a deterministic state machine with no I/O.

`lead` takes requests and the passing of time, and gives answers and numbered events. `group`
ranks workers and holds their barriers, and `catalog` elects each table's initialiser.
"""
