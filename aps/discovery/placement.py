"""Which server should back up which shard. Every server works out the same answer."""

from collections.abc import Mapping, Sequence

from aps.discovery.records import Node, Record


def placement(records: Mapping[int, Record], nodes: Sequence[Node]) -> dict[int, Node]:
    """As many backups as can be are on another host than their primary. Few are moved for that."""
    nodes = [
        node for node in nodes if not node.lent or any(node == r.primary for r in records.values())
    ]
    primaries = {record.primary for record in records.values()}
    listed = {shard: record.backup for shard, record in records.items() if record.backup}
    spares = [node for node in nodes if node not in primaries and node not in listed.values()]
    apart = {node: s for s, node in listed.items() if node.host != records[s].primary.host}

    def place(shard: int, tried: set[Node]) -> bool:
        """Find it a free server, or else one whose shard can be given another."""
        host = records[shard].primary.host
        elsewhere = [n for n in (*spares, *listed.values()) if n.host != host and n not in tried]
        tried.update(elsewhere)
        for node in sorted(elsewhere, key=lambda node: node in apart):
            if node not in apart or place(apart[node], tried):
                apart[node] = shard
                return True
        return False

    # Shards with no backup come first, and those whose primary is gone can feed none.
    living = [shard for shard, record in records.items() if record.primary in nodes]
    for shard in sorted(living, key=lambda shard: (shard in listed, shard)):
        if shard not in apart.values():
            place(shard, set())
    chosen = {shard: node for node, shard in apart.items()}
    chosen |= {s: node for s, node in listed.items() if s not in chosen and node not in apart}
    left = [node for node in (*spares, *listed.values()) if node not in chosen.values()]
    return chosen | dict(zip(sorted(set(living) - set(chosen)), left, strict=False))
