from collections import deque

import pytest

from aps.base.limits import CREDIT, WINDOW
from aps.clientside.window import Window


def transfer(window, monkeypatch, *, block_seconds, round_trip, blocks=20_000):
    """Send over a link that is only arithmetic. Return the share of the time that it was busy."""
    now, free, cursor, acks = 0.0, 0.0, 0, deque()
    monkeypatch.setattr("aps.base.runtime.now", lambda: now)
    for block in range(blocks):
        while acks and (block - cursor >= window.size or acks[0] <= now):
            now, cursor = max(now, acks.popleft()), cursor + 1
            if not cursor % 4:
                window.on_ack(cursor)
        window.on_send(block, cursor - cursor % 4)
        free = max(free, now) + block_seconds
        acks.append(free + round_trip)
    return blocks * block_seconds / free


@pytest.mark.parametrize("holds", [0.1, 3, 50, 200])
def test_it_fills_the_link_and_queues_little_more(monkeypatch, holds):
    window = Window(WINDOW)
    assert transfer(window, monkeypatch, block_seconds=1, round_trip=holds) > 0.9
    assert window.size <= 2.5 * (holds + WINDOW)


def test_it_stops_at_the_credit(monkeypatch):
    window = Window(WINDOW)
    transfer(window, monkeypatch, block_seconds=1e-9, round_trip=1, blocks=20 * CREDIT)
    assert window.size == CREDIT
