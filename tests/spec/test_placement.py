import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from aps.control.shares import whole_buckets
from aps.spec.layout import Layout
from aps.spec.placement import Placement

WEIGHTS = st.lists(st.integers(0, 9), min_size=1, max_size=5).filter(any)


def reshared(placement, weights):
    origins = [server if server < placement.servers else None for server in range(len(weights))]
    return placement.reshared(origins, whole_buckets(weights, placement.owners.size))


@given(st.integers(1, 11), WEIGHTS, st.integers(1, 20_000))
def test_each_server_numbers_its_rows_in_order_with_no_gap(servers, weights, count):
    for placement in Placement(servers), reshared(Placement(servers), weights):
        owners, places = placement.locate(ids := np.arange(count))
        for server, rows in enumerate(placement.rows(count)):
            assert rows <= placement.most_rows(count)
            assert places[owners == server].tolist() == list(range(rows))
            assert (
                not rows or (placement.ids(server, np.arange(rows)) == ids[owners == server]).all()
            )


@given(WEIGHTS, WEIGHTS)
def test_only_the_buckets_that_must_change_hands_do(before, after):
    old = reshared(Placement(), before)
    new = reshared(old, after)
    kept = sum(map(min, old.counts, new.counts))
    assert (old.owners == new.owners).sum() == kept


@given(WEIGHTS, st.integers(1, 30_000_000), st.integers(0, 3))
def test_blocks_cover_a_table_and_none_crosses_a_stripe(weights, size, halvings):
    layout = Layout("float32", ("x",), ((size,),))
    blocks = [
        b
        for shard in layout.shards(reshared(Placement(), weights))
        for b in layout.blocks(shard, halvings)
    ]
    assert [0, *(stop for _, stop in blocks)] == [*(start for start, _ in blocks), size]
    assert all(start // layout.stripe == (stop - 1) // layout.stripe for start, stop in blocks)


def test_a_new_server_gets_its_part_of_the_lowest_rows():
    assert 23 <= reshared(Placement(3), [1, 1, 1, 1]).rows(100)[3] <= 27
