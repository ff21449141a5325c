"""What the states of a table's shards, at one cut, say about the table as a whole."""

from collections.abc import Collection, Sequence

from aps.protocol.messages import ShardState, StepCounts


def is_torn(states: Collection[ShardState]) -> bool:
    """Did some shard's latest assignment stop part of the way, or never reach another shard?"""
    latest = [next(reversed(state.assigned.items())) for state in states if state.assigned]
    return any(
        state.torn or any(state.assigned.get(session, 0) < last for session, last in latest)
        for state in states
    )


def least_steps(states: Sequence[ShardState]) -> StepCounts | None:
    """A write that only some shards have had whole was never acknowledged."""
    counts = [state.steps for state in states if state.steps]
    if len(counts) < len(states):
        return None
    ranks = [rank for rank in counts[0].by_rank if all(rank in each.by_rank for each in counts)]
    by_rank = {rank: min(each.by_rank[rank] for each in counts) for rank in ranks}
    return StepCounts(by_rank, min(each.other_writes for each in counts))
