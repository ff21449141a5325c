"""The options of `aps serve`, which `aps run` takes too."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from aps.base import limits
from aps.base.address import Address, advertised
from aps.base.errors import UsageError
from aps.kernels.devices import expand

UNITS = "kmgt"
ALIKE = (
    "host", "max_memory", "evict_after", "tls_cert", "tls_key", "checkpoint_dir",
    "checkpoint_every", "join", "shards", "backups",
)  # fmt: skip


def for_each(servers: int, given: Mapping[str, Any]) -> list[list[str]]:
    """Each server's arguments. Their ports count upward, and they take the devices in turn."""
    shared = [f"--{_dashed(name)}={given[name]}" for name in ALIKE if given[name] is not None]
    shared += [f"--{_dashed(name)}" for name in ("insecure", "exit_when_done") if given[name]]
    shared += [f"--plugin={name}" for name in given["plugin"] or ()]
    port, devices, each = given["port"], expand(given["device"]), []
    if port + servers > 65536:
        raise UsageError(f"{servers} servers don't fit from --port {port} upward; use a lower one")
    for index in range(servers):
        own = [f"--port={port and port + index}", f"--device={devices[index % len(devices)]}"]
        if public := given["advertise"]:
            if (first := advertised(public, 1)) == advertised(public, 2):  # it names a port
                public = Address(first.host, first.port + index)
            own.append(f"--advertise={public}")
        each.append(shared + own)
    return each


def is_given(context: typer.Context, name: str) -> bool:
    source = context.get_parameter_source(name)
    return bool(source and source.name != "DEFAULT")


def repeated(context: typer.Context, names: Iterable[str]) -> list[str]:
    """These options as they were given, for another command."""
    given = {f"--{_dashed(name)}": context.params[name] for name in names}
    lists = {flag: v if isinstance(v, list | tuple) else [v] for flag, v in given.items() if v}
    return [flag if v is True else f"{flag}={v}" for flag, values in lists.items() for v in values]


def _dashed(name: str) -> str:
    return name.replace("_", "-")


def parse_bytes(text: str) -> int:
    """Read 4GiB, 4G (the same), 4 GB (decimal) or 4294967296."""
    match = re.fullmatch(rf"([0-9]*\.?[0-9]+)\s*(?:([{UNITS}])(i?))?(b?)", text.strip().lower())
    if not match:
        raise typer.BadParameter(f"{text!r} is not a size; write it like 512MiB or 4GB")
    number, unit, binary, suffix = match.groups()
    scale = (1000 if suffix and not binary else 1024) ** (UNITS.index(unit) + 1 if unit else 0)
    if (size := int(float(number) * scale)) < 1:
        raise typer.BadParameter(f"{text!r} leaves no room for a table")
    return size


def parse_path(text: str) -> Path:
    try:
        return limits.path("it", text)
    except UsageError as error:
        raise typer.BadParameter(str(error)) from None


Host = Annotated[str, typer.Option(help="The address to listen on.")]
Port = Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free one.")]
Advertise = Annotated[
    str | None, typer.Option(metavar="HOST[:PORT]", help="Where other servers can find this one.")
]
Device = Annotated[str, typer.Option(metavar="cpu|cuda:N|cuda:all", help="Where shards live.")]
Plugins = Annotated[
    list[str] | None,
    typer.Option(metavar="MODULE|FILE", help="A module that defines rules. May be repeated."),
]
MaxMemory = Annotated[
    int | None,
    typer.Option(
        parser=parse_bytes,
        metavar="SIZE",
        help="The most that shards and their state may take.  [default: all of the device's]",
    ),
]
EvictAfter = Annotated[
    float, typer.Option(min=0.2, metavar="SECONDS", help="Evict a client that is this long silent.")
]
ExitWhenDone = Annotated[
    bool, typer.Option("--exit-when-done", help="Exit once every worker has come and gone.")
]
Insecure = Annotated[
    bool, typer.Option("--insecure", help="Listen beyond loopback with no APS_TOKEN.")
]
TlsCert = Annotated[
    Path | None,
    typer.Option(parser=parse_path, metavar="FILE", help="Speak only TLS, with this PEM."),
]
TlsKey = Annotated[
    Path | None, typer.Option(parser=parse_path, metavar="FILE", help="Its key, if that is apart.")
]
CheckpointDir = Annotated[
    Path | None,
    typer.Option(parser=parse_path, metavar="FOLDER", help="Restore from here, and save here."),
]
CheckpointEvery = Annotated[
    float | None, typer.Option(min=0, metavar="SECONDS", help="0 means never.  [default: 600]")
]
Join = Annotated[
    str | None,
    typer.Option(metavar="HOST:PORT|etcd://HOST:PORT/JOB", help="Take a place in this job."),
]
Shards = Annotated[
    int | None, typer.Option(min=1, max=limits.SERVERS, help="How many that job has.")
]
Backups = Annotated[int, typer.Option(min=0, max=1, help="How many each of those has.")]
MaxRestarts = Annotated[
    int, typer.Option(min=0, help="How many times each worker may fail and be started again.")
]
