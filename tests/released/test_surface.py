"""A program that was written against a release keeps working. Additions are free."""

import json
import pickle
import subprocess
import sys

import pytest

from tests.released import surface

RELEASES = ["b66d66a"]
BY_PLACE = "POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD"
GATHERING = "VAR_POSITIONAL", "VAR_KEYWORD"


def breaks(old, new):
    """How a program could tell that the surface has changed."""
    for name, facts in old.items():
        if name not in new:
            yield f"{name} is gone"
            continue
        for fact, was in facts.items():
            now = new[name].get(fact)
            if fact == "parameters" and now is not None:
                yield from (f"{name}: {text}" for text in broken_calls(was, now))
            elif not (set(was) <= set(now) if fact == "bases" else was == now):
                yield f"{name}: {fact} was {was}, and is {now}"


def broken_calls(old, new):
    named = {parameter["name"]: parameter for parameter in new}
    for place, was in enumerate(old):
        now = named.pop(was["name"], None)
        if was["kind"] in GATHERING:
            if was["kind"] not in (parameter["kind"] for parameter in new):
                yield f"{was['name']} is gone"
        elif not now:
            yield f"{was['name']} is gone"
        elif was["kind"] in BY_PLACE and (now["kind"] not in BY_PLACE or new.index(now) != place):
            yield f"{was['name']} has moved"
        elif was["default"] not in (None, now["default"]):
            yield f"{was['name']} has another default"
    for added in named.values():
        if added["default"] is None and added["kind"] not in GATHERING:
            yield f"{added['name']} is now required"


@pytest.mark.parametrize("release", RELEASES)
def test_every_name_flag_variable_route_and_metric_is_still_there(release):
    released = json.loads((surface.HERE / f"{release}.json").read_text())
    assert list(breaks(released, surface.describe())) == []


@pytest.mark.parametrize("release", RELEASES)
def test_pickled_options_load_in_a_new_process(release):
    code = f"import pickle; print(pickle.load(open({f'{surface.HERE}/{release}.pickle'!r}, 'rb')))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == str(
        pickle.loads(pickle.dumps(surface.options()))
    )


def function(a, b=1, *, c=2): ...


@pytest.mark.parametrize(
    ("later", "broken"),
    [
        (lambda a, b=1, *, c=2: None, False),
        (lambda a=0, b=1, d=3, *, c=2, e=4, **more: None, False),
        (lambda a, b=1: None, True),
        (lambda a, d=3, b=1, *, c=2: None, True),
        (lambda a, *, b=1, c=2: None, True),
        (lambda a, b=5, *, c=2: None, True),
        (lambda a, b=1, *, c=2, d: None, True),
    ],
)
def test_a_change_is_told_from_an_addition(later, broken):
    old, new = ({"f": surface._callable(each)} for each in (function, later))
    assert bool(list(breaks(old, new | {"g": {}}))) == broken
    assert list(breaks(old, {})) == ["f is gone"]
