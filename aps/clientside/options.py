"""A client's options: checked where the user gives them, with the launcher's defaults."""

import logging
import os
import ssl
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from aps.base import limits, runtime
from aps.base.access import Access
from aps.base.address import Where, parse
from aps.base.errors import UsageError
from aps.compression import Compression, chosen
from aps.spec.consistency import Consistency

log = logging.getLogger("aps")

# What `aps run`, torchrun and Slurm set, in order of precedence
RANK = ("APS_RANK", "RANK", "SLURM_PROCID")
WORKERS = ("APS_WORKERS", "WORLD_SIZE", "SLURM_NTASKS")
RESTARTS = ("APS_RESTARTS",)
TIMEOUT_SECONDS = 30.0
SPECIAL_STEPS = 0xFFFFFFF0  # Slurm numbers a batch script's and a shell's own step from here


@dataclass(frozen=True)
class Options:
    """What a session needs to know."""

    where: Where
    access: Access
    transport: str
    compression: Compression | None
    halved: bool  # pulls travel as bfloat16
    group: str
    consistency: Consistency | None
    name: str
    readonly: bool
    workers: int
    rank: int | None
    timeout: float
    restarted: bool  # the others may have finished meanwhile, so it waits for none to join

    @classmethod
    def checked(
        cls,
        *,
        address: str | Iterable[str] | None = None,
        table: str = "params",
        consistency: Consistency | None = None,
        name: str | None = None,
        readonly: bool = False,
        workers: int | None = None,
        timeout: float = TIMEOUT_SECONDS,
        transport: str = "auto",
        compression: str | Compression | None = None,
        pull_dtype: Any = None,
        token: str | None = None,
        tls: ssl.SSLContext | None = None,
    ) -> "Options":
        if address is None and not (address := os.environ.get("APS_ADDRESS")):
            raise UsageError(
                'no servers were named; pass address="HOST:PORT", set APS_ADDRESS, '
                "or start this program with `aps run`"
            )
        if transport not in ("auto", "tcp", "shm"):
            raise UsageError(f'transport must be "auto", "tcp" or "shm", not {transport!r}')
        rank = _from_environment(RANK, 0)
        if workers is None:
            workers = _from_environment(WORKERS, 1) or 1
            if workers > 1 and not readonly and _counted_by_sbatch():
                log.warning(
                    "expecting %d workers, since SLURM_NTASKS says so, but `srun` didn't start "
                    "this process; if it is the only worker, pass workers=1",
                    workers,
                )
        limits.at_most(limits.whole("workers", workers, 1), limits.SESSIONS, "workers", "use fewer")
        if name is None:
            process = f"pid{os.getpid()}" if rank is None else rank
            name = f"{runtime.current().hostname()}/{process}"
        return cls(
            where=(where := parse(address)),
            access=Access.of(where, token, tls),
            transport=transport,
            compression=chosen(compression),
            halved=_halved(pull_dtype),
            group=limits.name("table", table),
            consistency=_mode(consistency),
            name=limits.name("name", name),
            readonly=flag("readonly", readonly),
            workers=int(workers),
            rank=rank,
            timeout=limits.number("timeout", timeout, 0.05),
            restarted=bool(_from_environment(RESTARTS, 0)),
        )


def flag(what: str, value: object) -> bool:
    if value not in (False, True):
        raise UsageError(f"{what} must be True or False, not {value!r}")
    return bool(value)


def _halved(dtype: Any) -> bool:
    name = str(getattr(dtype, "__name__", dtype)).strip().lower().removeprefix("torch.")
    if dtype is not None and name not in ("bfloat16", "bf16"):
        raise UsageError(f'pull_dtype must be "bfloat16", or None for the table\'s, not {dtype!r}')
    return dtype is not None


def _mode(consistency: Consistency | None) -> Consistency | None:
    if not isinstance(consistency, Consistency | None):
        raise UsageError(
            f"consistency must be aps.Async(), aps.Bounded(s) or aps.Sync(), not {consistency!r}"
        )
    return consistency


def _counted_by_sbatch() -> bool:
    """A batch script has its job's SLURM_NTASKS, but only what `srun` starts is in a step."""
    source = next(name for name in WORKERS if os.environ.get(name, "").strip())
    step = os.environ.get("SLURM_STEP_ID", os.environ.get("SLURM_STEPID", ""))
    return source == "SLURM_NTASKS" and not (step.isdecimal() and int(step) < SPECIAL_STEPS)


def _from_environment(names: tuple[str, ...], least: int) -> int | None:
    for name in names:
        if text := os.environ.get(name, "").strip():
            return limits.whole(f"${name}", int(text) if text.isdecimal() else text, least)
    return None
