"""A simulated process: the runtime that aps's code sees, and what can be done to it."""

import concurrent.futures
import contextvars
import errno
import os
import random
from collections import deque
from functools import partial

from aps.base import runtime
from tests.simulator.etcd import Gateway
from tests.simulator.loop import Loop
from tests.simulator.network import Listener, Socket

EPOCH = 1_800_000_000.0


class PowerCut(BaseException):
    """Ends a call on the disk thread where it stands."""


class Process(runtime.Runtime):
    """Code that runs in its `context` finds it as the runtime. Once killed, it never runs again."""

    spins = shares_memory = False

    def __init__(self, world, host):
        self.world, self.host, self.alive = world, host, True
        world.processes.append(self)
        self.loops, self.frozen = [], 0
        self.on_disk_call = None  # a fault that waits for the next write or sync
        self._random = random.Random(world.random.random())
        self._skew = self._random.uniform(-0.05, 0.05)
        self._unsynced = set()  # inodes
        self.context = contextvars.Context()
        self.context.run(runtime.CURRENT.set, self)
        self._helper = Worker(self)
        self.loop = self._new_loop()
        if world.etcd:
            self.etcd = partial(Gateway, world.etcd, world.network, host)

    def run(self, coroutine):
        return self.loop.create_task(coroutine, context=self.context.copy())

    def call(self, callback):
        """As a signal's handler is called."""
        self.loop.call_soon(callback, context=self.context.copy())

    def freeze(self):
        self.frozen += 1
        for loop in self.loops:
            loop.pause()

    def thaw(self):
        self.frozen -= 1
        for loop in self.loops:
            loop.resume()

    def kill(self, *, power=False):
        """Without `power`, its kernel lives on, closes its sockets, and keeps what was written."""
        self.alive = False
        for loop in self.loops:
            loop.dead = True
        for sock in [sock for sock in self.world.network.open if sock.process is self]:
            sock.vanish() if power and isinstance(sock, Socket) else sock.close()
        for path in sorted(self.world.folder.rglob("*")) if power and self._unsynced else ():
            if path.is_file() and path.stat().st_ino in self._unsynced:
                os.truncate(path, int(path.stat().st_size * self._random.random()))

    def monotonic(self):
        return self.world.scheduler.now

    def time(self):
        return EPOCH + self.world.scheduler.now + self._skew

    def random_id(self):
        return self._random.getrandbits(63)

    def hostname(self):
        return self.host

    def collect_soon(self):
        pass

    def machine(self):
        return self.host

    def traffic(self):
        return {}

    async def connect(self, address):
        return await self.world.network.connect(self, address)

    def listen(self, address):
        return Listener(self.world.network, self, address.port)

    def poller(self, sock):
        return sock.readable

    def loop_thread(self, name, main):
        loop = self._new_loop()

        def finish(task):
            task.result()
            for other in loop.tasks:
                other.cancel()

        loop.create_task(main(), context=self.context.copy()).add_done_callback(finish)
        return loop, lambda: None

    def worker_thread(self, name):
        return Worker(self)

    def write(self, file, data):
        if self.world.disk_full:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        self._unsynced.add(os.fstat(file.fileno()).st_ino)
        file.write(data)
        file.flush()
        self._pass_disk_call()

    def sync(self, path):
        self._pass_disk_call()
        self._unsynced.discard(path.stat().st_ino)

    def _pass_disk_call(self):
        if self.on_disk_call and self._random.random() < 0.2:
            fault, self.on_disk_call = self.on_disk_call, None
            fault()
            if not self.alive:
                raise PowerCut

    def _new_loop(self):
        self.loops.append(loop := Loop(self.world.scheduler, self.world.on_error, self._helper))
        loop.paused = self.frozen
        return loop


class Worker(concurrent.futures.Executor):
    """A thread for calls that block. Each takes a while, and then runs in one step."""

    def __init__(self, process):
        self._process, self._calls = process, deque()

    def submit(self, work, *arguments):
        self._calls.append((future := concurrent.futures.Future(), partial(work, *arguments)))
        if len(self._calls) == 1:
            self._schedule()
        return future

    def shutdown(self, wait=True, *, cancel_futures=False):
        for future, _ in self._calls if cancel_futures else ():
            future.cancel()
        while self._calls and self._process.alive:
            self._run(*self._calls.popleft())

    def _schedule(self):
        process = self._process
        seconds = process.world.disk_seconds * process._random.random()
        process.loop.call_later(seconds, self._next, context=process.context.copy())

    def _next(self):
        if self._calls:
            self._run(*self._calls[0])
            self._calls.popleft()
        if self._calls:
            self._schedule()

    def _run(self, future, work):
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(work())
            except PowerCut:
                pass
            except Exception as error:
                future.set_exception(error)
