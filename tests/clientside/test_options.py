"""Mistakes are refused where they are made, before any server is asked."""

import subprocess
import sys

import numpy as np
import pytest
import torch

import aps
from aps.base import limits
from aps.base.address import Address, advertised, parse
from aps.cli.server_options import parse_bytes
from tests.support.jobs import zeros


@pytest.mark.parametrize(
    "typed",
    [
        "a.example:1,[::1]:7000",
        " a.example:1, [::1]:7000 ,\r\n",
        "a.example:1 [::1]:7000",
        "tcp://a.example:1,tcp://[::1]:7000",
        ["a.example:1", " [::1]:7000"],
    ],
)
def test_addresses_as_people_type_them(typed):
    assert parse(typed) == (Address("a.example", 1), Address("::1", 7000))


@pytest.mark.parametrize(
    ("typed", "want"), [("h", "h:7"), ("h:8", "h:8"), ("::1", "[::1]:7"), ("[::1]", "[::1]:7")]
)
def test_an_advertised_host_takes_the_servers_port(typed, want):
    assert str(advertised(typed, 7)) == want


@pytest.mark.parametrize(
    ("typed", "want"),
    [("1024", 1024), ("1.5 GiB", 3 << 29), ("2G", 2 << 30), ("2gb", 2 * 10**9), ("512Mi", 2**29)],
)
def test_sizes_as_people_type_them(typed, want):
    assert parse_bytes(typed) == want


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"address": None}, "APS_ADDRESS"),
        ({"address": " "}, "empty"),
        ({"address": "localhost"}, "HOST:PORT"),
        ({"address": "h:70000"}, "65535"),
        ({"address": "::1:7000"}, r"\[::1\]:7000"),
        ({"address": "http://h:80"}, "HOST:PORT"),
        ({"address": ("h", 7000)}, "HOST:PORT"),
        ({"address": "h:1,h:1"}, "twice"),
        ({"table": ""}, "table must be a non-empty string"),
        ({"name": "n" * 2000}, "1,024"),
        ({"workers": 0}, "workers"),
        ({"workers": 2.5}, "workers"),
        ({"timeout": -1}, "timeout"),
        ({"timeout": None}, "timeout"),
        ({"readonly": "no"}, "True or False"),
        ({"transport": "udp"}, "transport"),
        ({"consistency": "sync"}, "consistency"),
        ({"optimizer": aps.SGD}, r"SGD\(\)"),
        ({"optimizer": torch.optim.SGD([torch.ones(1)])}, "not torch.optim"),
        ({"optimizer": {"fc.*": aps.SGD()}}, "matches tensor 'params'"),
        ({"param": [1.0, 2.0]}, "it is a list"),
        ({"param": np.broadcast_to(zeros(1), 2)}, "read-only"),
        ({"param": np.float32(1)}, "read-only"),
        ({"param": zeros(2, complex)}, "can't store complex128"),
        ({"param": zeros(2, ">f4")}, "another order"),
        ({"param": zeros(0)}, "at least one element"),
        ({"param": {}}, "at least one element"),
        ({"param": {1: zeros(2)}}, "name must be a non-empty string"),
        ({"param": {"a": zeros(2), "b": zeros(2, int)}}, "'a' is float32 and 'b' is int64"),
        ({"param": {"a": zeros(2)}, "grad": zeros(2)}, "grad"),
        ({"param": torch.ones(2).to_sparse()}, "param can't be used"),
        ({"grad": zeros(2, np.float16)}, "float32 but grad is float16"),
        ({"grad": zeros(3)}, r"\(2,\).*\(3,\) in grad"),
    ],
)
def test_bad_options(options, complaint):
    with pytest.raises(aps.ApsError, match=complaint):
        aps.Client(**{"param": zeros(2), "address": "127.0.0.1:1", **options})


def test_too_many_tensors():
    tensors = {str(i): zeros(1) for i in range(limits.TENSORS + 1)}
    with pytest.raises(aps.LimitError, match="100,001 tensors"):
        aps.Client(tensors, address="127.0.0.1:1")


def test_importing_aps_loads_nothing_heavy():
    program = "import aps, sys; print({'numba', 'cupy', 'torch', 'aiohttp'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"
