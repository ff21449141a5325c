"""aps's public surface, as plain data.

`python -m tests.released.surface RELEASE` records it here, with some pickled options. Run that
once, when a release is made.
"""

import contextlib
import importlib
import inspect
import io
import json
import pickle
import re
import sys
import urllib.error
import urllib.request
from pathlib import Path
from unittest import mock

import msgspec
import typer

import aps
import aps.cli
from aps.dashboard import metrics, snapshot

HERE = Path(__file__).parent
MODULES = (
    "aps", "aps.blocking", "aps.compression", "aps.kvstore", "aps.ray", "aps.schedules",
    "aps.shards", "aps.torch",
)  # fmt: skip
PROTOCOLS = re.compile(r"__(a?enter|a?exit|a?iter|a?next|await|call)__")
VARIABLE = re.compile(
    r'"(APS_[A-Z_]+|ETCDCTL_[A-Z]+|SLURM_[A-Z_]+|RANK|WORLD_SIZE|OMP_NUM_THREADS|PYTHONUNBUFFERED)"'
)
ROUTES = "/", "/report.html", "/api/status", "/metrics"


def describe():
    """A dict from each public thing's name to what programs may rely on."""
    return dict([*_library(), *_commands(), *sorted(_variables(), key=str), *_pages()])


def options():
    """One of each thing that a program may have pickled, in a checkpoint or for a subprocess."""
    warm = aps.schedules.Warmup(aps.schedules.Cosine(0.1, 100), 10)
    return [
        aps.SGD(lr=warm, momentum=0.9), aps.Adam(lr=0.1), aps.AdamW(), aps.Adamax(), aps.Adagrad(),
        aps.Adadelta(), aps.RMSprop(), aps.Add(), aps.Assign(), aps.DelayedNesterov(), aps.Async(),
        aps.Bounded(2), aps.Sync("sum"), aps.Downpour(every=3), aps.EASGD(4), aps.Averaging(4),
        aps.DiLoCo(4), aps.Plan(2, 10), aps.Train(1, range(3)), aps.Validate(1), aps.AdjustLR(1, 2),
        aps.compression.TopK(), aps.compression.TwoBit(), aps.shards.split(10_000, 2),
        aps.LimitError("too many"), aps.UnavailableError("gone"),
    ]  # fmt: skip


def _library():
    for name in MODULES:
        module = importlib.import_module(name)
        for each in module.__all__:
            yield from _thing(f"{name}.{each}", getattr(module, each))
    for path, kind in _returned().items():
        yield from _members(path, kind)


def _returned():
    """The classes that programs only get from a call."""

    def of(function):
        return inspect.signature(function, eval_str=True).return_annotation

    return {
        "aps.torch.attach()": of(aps.torch.attach),
        "aps.Client.controller()": of(aps.Client.controller),
        "aps.blocking.Client.controller()": of(aps.blocking.Client.controller),
        "aps.kvstore.create()": type(aps.kvstore.create()),
        "aps.kvstore.create(blocking=True)": type(aps.kvstore.create(blocking=True)),
    }


def _thing(path, thing):
    if inspect.ismodule(thing):
        yield path, {}
    elif not inspect.isclass(thing):
        yield path, _callable(thing)
    elif issubclass(thing, Exception):
        yield path, {"bases": [base.__name__ for base in thing.__mro__]}
    else:
        yield path, _callable(thing)
        yield from _members(path, thing)


def _members(path, kind):
    fields = getattr(kind, "__dataclass_fields__", {})
    for name in sorted({*dir(kind), *fields}):
        owner = next((base for base in kind.__mro__ if name in vars(base)), kind)
        public = not name.startswith("_") or PROTOCOLS.fullmatch(name)
        if public and owner.__module__.startswith("aps"):
            member = getattr(kind, name, None)
            yield f"{path}.{name}", _callable(member) if inspect.isroutine(member) else {}


def _callable(function):
    parameters = [
        {"name": each.name, "kind": each.kind.name, "default": _default(each)}
        for each in inspect.signature(function).parameters.values()
    ]
    return {"parameters": parameters, "async": inspect.iscoroutinefunction(function)}


def _default(parameter):
    return None if parameter.default is parameter.empty else repr(parameter.default)


def _commands():
    apps = []
    unrun = mock.patch.object(typer.Typer, "__call__", lambda app, **_: apps.append(app))
    with unrun, mock.patch("signal.signal"):
        aps.cli.main()
    root = typer.main.get_command(apps[0])
    for name, command in {"": root, **root.commands}.items():
        arguments = [each for each in command.params if each.param_type_name == "argument"]
        yield f"aps {name}".strip(), {"arguments": [each.nargs for each in arguments]}
        for each in command.params:
            if each.param_type_name == "option" and not each.hidden:
                for flag in (*each.opts, *each.secondary_opts):
                    facts = {"default": str(each.default), "takes a value": not each.is_flag}
                    yield f"aps {name} {flag}", facts


def _variables():
    root = Path(aps.__file__).parent
    for file in (*root.rglob("*.py"), *(root / "dashboard").glob("*.py")):
        for name in VARIABLE.findall(file.read_text()):
            yield f"${name}", {}


def _pages():
    """As a real dashboard serves them."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with contextlib.redirect_stderr(io.StringIO()), aps.LocalCluster(dashboard=True) as cluster:
        for route in ROUTES:
            url = cluster.dashboard_url.rstrip("/") + route
            with contextlib.suppress(urllib.error.HTTPError), opener.open(url) as page:
                yield f"GET {route}", {"type": page.headers.get_content_type()}
    yield from _fields("GET /api/status ", msgspec.inspect.type_info(snapshot.Snapshot))
    text = metrics.exposition(snapshot.Snapshot(time=0, address="")).decode()
    for name, kind in re.findall(r"# TYPE (\S+) (\S+)", text):
        yield f"metric {name}", {"type": kind}


def _fields(path, kind):
    for field in getattr(kind, "fields", ()):
        yield f"{path}.{field.name}", {}
        yield from _fields(f"{path}.{field.name}", field.type)
    for inner in (*getattr(kind, "types", ()), *filter(None, [getattr(kind, "item_type", None)])):
        yield from _fields(path, inner)


if __name__ == "__main__":
    lines = (f"{json.dumps(name)}: {json.dumps(facts)}" for name, facts in describe().items())
    (HERE / f"{sys.argv[1]}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    (HERE / f"{sys.argv[1]}.pickle").write_bytes(pickle.dumps(options()))
