"""What this process may use of its machine, which in a container is not all of it."""

import contextlib
import errno
import functools
import math
import os
import resource
import socket
from collections.abc import Iterator
from pathlib import Path

from aps.base import limits

FAR_AWAY = "192.0.2.1"  # reserved for examples. Only its route is looked up.
CGROUPS, OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


@functools.cache
def memory() -> int:
    """In bytes."""
    installed = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    caps = (*_caps("", "memory.max"), *_caps("memory", "memory.limit_in_bytes"))
    return min([installed, *(cap for (cap,) in caps)])


def cores() -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    quotas = (*_caps("", "cpu.max"), *_caps("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us"))
    return min([allowed or 1, *(math.ceil(quota / period) for quota, period in quotas)])


def allow_many_connections() -> None:
    """Raise the soft limit on open files, which is often 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 2 * limits.CONNECTIONS
    if soft != resource.RLIM_INFINITY and soft < wanted:
        allowed = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        with contextlib.suppress(ValueError, OSError):  # a sandbox may forbid it
            resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))


def lack_of_descriptors(error: OSError) -> str | None:
    """The cause and the fix, if that is what the error means."""
    if error.errno == errno.ENFILE:
        return "this machine has too many open files; raise the sysctl fs.file-max"
    if error.errno == errno.EMFILE:
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        return f"this process has its limit of {limit:,} open files; raise `ulimit -n`"
    return None


def source_toward(host: str = FAR_AWAY) -> str | None:
    """This machine's address on its route there. Connecting a datagram socket sends nothing."""
    with contextlib.suppress(OSError):
        family, *_, where = min(socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM))
        with socket.socket(family, socket.SOCK_DGRAM) as sock:
            sock.connect(where)
            return str(sock.getsockname()[0])
    return None


def outward_address() -> str:
    """This machine's address as others would most likely dial it."""
    import psutil

    found = (each for own in psutil.net_if_addrs().values() for each in own)
    own = (e.address for e in found if e.family == socket.AF_INET and e.address[:4] != "127.")
    return source_toward() or next(own, "127.0.0.1")


def _caps(controller: str, *files: str) -> Iterator[list[int]]:
    """The numbers in these files, for each of our control groups in which they set a limit."""
    for group in _groups(controller):
        with contextlib.suppress(OSError, ValueError):  # no such file, or it says "max"
            numbers = [int(word) for file in files for word in (group / file).read_text().split()]
            if min(numbers) > 0:
                yield numbers


def _groups(controller: str) -> list[Path]:
    """This process's group and those above it. Version 2 has one tree, whose controller is ""."""
    own = Path("/")
    with contextlib.suppress(OSError):
        for line in OWN_CGROUPS.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controller in controllers.split(","):
                own = Path(path)
    return [CGROUPS / controller / group.relative_to("/") for group in (own, *own.parents)]
