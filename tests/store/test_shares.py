"""The shares that the lead chooses, against the limit that any placement has."""

import random

import pytest

from aps.control.shares import Holder, Network, is_worth_it


def solved(rates, workers=None, rooms=None):
    machines = list(map(str, range(len(rates))))
    network = Network(
        dict(zip(machines, rates, strict=True)),
        dict(zip(machines, workers or [1] * len(rates), strict=True)),
    )
    holders = list(map(Holder, machines, rooms or [1] * len(rates)))
    return network, holders, network.best_shares(holders)


@pytest.mark.parametrize(
    ("rates", "workers", "rooms", "expected"),
    [
        ([400] * 4, None, None, [0.25] * 4),
        ([400, 400, 400, 100], None, None, [1 / 3] * 3 + [0]),
        ([100, 400, 400, 400], None, None, [0] + [1 / 3] * 3),
        ([400] * 4, None, [0.1, 1, 1, 1], [0.1, 0.3, 0.3, 0.3]),
        ([400, 100], None, None, [0.5, 0.5]),  # either way, each link carries the model once
        ([400, 400], [3, 1], None, [1, 0]),
        ([300, 100, 400], [0, 0, 4], [1, 1, 0], [0.75, 0.25, 0]),
    ],
)
def test_shares(rates, workers, rooms, expected):
    assert solved(rates, workers, rooms)[2] == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("seed", range(20))
def test_no_other_shares_are_faster(seed):
    draw = random.Random(seed)
    rates = [draw.choice([100, 200, 400, 1000]) for _ in range(draw.randint(2, 6))]
    network, holders, best = solved(rates, [draw.randint(0, 2) for _ in rates])
    for _ in range(200):
        weights = [draw.random() ** 3 for _ in rates]
        other = [weight / sum(weights) for weight in weights]
        assert network.seconds(holders, best) <= 1.03 * network.seconds(holders, other)


def test_noise_in_the_measurements_moves_nothing():
    draw, (_, holders, shares) = random.Random(0), solved([400] * 4)
    for _ in range(200):
        network, _, best = solved([400 * draw.uniform(0.9, 1) for _ in range(4)])
        saving = 1 - network.seconds(holders, best) / network.seconds(holders, shares)
        assert not is_worth_it(saving, busy=1, cost=0)


def test_a_move_must_earn_its_cost():
    assert is_worth_it(0.3, busy=0.9, cost=10)
    assert not is_worth_it(0.3, busy=0.01, cost=10)
