"""All that a client or a server takes from its machine: time, chance, sockets, threads and disk.

The engines reach these only through `current()`. So the simulator in `tests/simulator` can give
each of its processes another runtime, and run the real code on virtual time.
"""

import asyncio
import contextlib
import contextvars
import gc
import os
import secrets
import select
import socket
import threading
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import Executor, ThreadPoolExecutor
from pathlib import Path
from typing import IO, Any

import uvloop

from aps.base.address import Address, Etcd

Main = Callable[[], Coroutine[Any, Any, None]]


class Runtime:
    """The real machine."""

    spins = True  # it may poll for a moment, where it would otherwise sleep
    shares_memory = True
    etcd: Callable[[Etcd], Any] | None = None  # makes a stand-in for `discovery.gateway.Gateway`
    monotonic: Callable[[], float] = time.monotonic

    def time(self) -> float:
        return time.time()

    def random_id(self) -> int:
        """63 bits. It is for telling things apart; secrets come from `secrets` itself."""
        return secrets.randbits(63)

    def hostname(self) -> str:
        return socket.gethostname()

    def machine(self) -> str:
        """A name that processes share if they share a link. A container has a link of its own."""
        with contextlib.suppress(OSError):
            boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
            return f"{boot}/{Path('/proc/self/ns/net').stat().st_ino}"
        return self.hostname()

    def traffic(self) -> dict[str, tuple[int, int]]:
        """The bytes that each network interface has received and sent, apart from loopback."""
        import psutil

        counters = psutil.net_io_counters(pernic=True).items()
        return {name: (c.bytes_recv, c.bytes_sent) for name, c in counters if name[:2] != "lo"}

    async def connect(self, address: Address) -> socket.socket:
        """A TCP socket that doesn't block."""
        loop, failure = asyncio.get_running_loop(), OSError()
        for family, kind, _, _, where in await loop.getaddrinfo(*address, type=socket.SOCK_STREAM):
            with contextlib.ExitStack() as stack:
                sock = stack.enter_context(socket.socket(family, kind))
                sock.setblocking(False)
                try:
                    await loop.sock_connect(sock, where)
                    if sock.getsockname() == sock.getpeername():  # TCP allows it, if none listens
                        raise ConnectionRefusedError("connection refused")
                except OSError as error:
                    failure = error
                else:
                    stack.pop_all()
                    return sock
        raise failure

    def listen(self, address: Address) -> socket.socket:
        found = socket.getaddrinfo(*address, type=socket.SOCK_STREAM)
        family, *_, where = min(found)  # IPv4 first, where a name has both
        return socket.create_server(where[:2], family=family, backlog=4096)

    def poller(self, sock: socket.socket) -> Callable[[int], object]:
        """Called with 0, the result says at once whether the socket has something to read."""
        poller = select.poll()
        poller.register(sock, select.POLLIN)
        return poller.poll

    def loop_thread(
        self, name: str, main: Main
    ) -> tuple[asyncio.AbstractEventLoop, Callable[[], None]]:
        """Run `main` on a new thread's loop. Returns that loop, and a call that waits for its end.

        The thread is a daemon, so that a forgotten client can't hold up an exit.
        """
        loop = uvloop.new_event_loop()

        def run() -> None:
            with asyncio.Runner(loop_factory=lambda: loop) as runner:
                runner.run(main())

        (thread := threading.Thread(target=run, name=name, daemon=True)).start()
        return loop, thread.join

    def worker_thread(self, name: str) -> Executor:
        """For calls that block. It is one thread, so they keep their order."""
        return ThreadPoolExecutor(1, name)

    def collect_soon(self) -> None:
        """Free large arrays that only cycles hold. The collector counts objects, and not bytes."""
        asyncio.get_running_loop().call_later(0.2, gc.collect)

    def write(self, file: IO[bytes], data: bytes) -> None:
        file.write(data)

    def sync(self, path: Path) -> None:
        """Until the file or folder would outlast a power cut."""
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


CURRENT = contextvars.ContextVar("aps runtime", default=Runtime())  # noqa: B039
current = CURRENT.get


def now() -> float:
    """Seconds on a clock that never goes back."""
    return current().monotonic()
