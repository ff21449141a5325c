import doctest

import pytest
from hypothesis import given
from hypothesis import strategies as st

import aps
from aps.base.limits import BLOCK_BYTES
from aps.shards import split
from aps.spec.layout import Layout


@given(st.integers(0, 2**45), st.integers(1, 300))
def test_shards_tile_the_array_and_the_last_takes_the_remainder(size, parts):
    shards = split(size, parts)
    assert [shard.size for shard in shards] == [size // parts] * (parts - 1) + [
        size // parts + size % parts
    ]
    assert [shard.offset for shard in shards] == [size // parts * i for i in range(parts)]


@pytest.mark.parametrize("arguments", [(-1, 2), (4, 0), (4.5, 2), (4, "2"), (4, True)])
def test_bad_counts_are_refused(arguments):
    with pytest.raises(aps.UsageError, match="whole number"):
        split(*arguments)


def test_the_docstring_is_right():
    assert doctest.testmod(aps.shards) == (0, 1)


@given(
    st.lists(st.integers(0, 200_000), min_size=1, max_size=8).filter(any),
    st.integers(1, 5),
    st.sampled_from(["float32", "float64", "bfloat16", "int8"]),
)
def test_the_pieces_of_all_blocks_cover_each_tensor_once(sizes, servers, dtype):
    layout = Layout(dtype, tuple(map(str, range(len(sizes)))), tuple((size,) for size in sizes))
    covered = [0] * len(sizes)
    for shard in split(layout.size, servers):
        for start, stop in layout.blocks(shard):
            assert 0 < (stop - start) * layout.master.itemsize <= BLOCK_BYTES
            for piece in layout.pieces(start, stop):
                assert covered[piece.tensor] == piece.start < piece.stop
                covered[piece.tensor] = piece.stop
    assert covered == sizes
