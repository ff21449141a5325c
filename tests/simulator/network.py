"""TCP between simulated hosts. A link is one direction, and may be slow or cut."""

import asyncio
import contextvars
import errno
import socket
from collections import Counter, deque
from functools import partial

RETRY_SECONDS = 0.2  # before what met a cut link is sent again
FIN, RESET = "fin", "reset"


class Network:
    def __init__(self, scheduler, random, latency, window):
        self.scheduler, self.random, self.window = scheduler, random, window
        self.cuts, self.delays = Counter(), Counter()  # by (source, target)
        self.down = set()  # hosts
        self.listeners = {}  # by (host, port)
        self.open = {}  # sockets, in order
        self._latency = latency

    def passes(self, source, target):
        return not (self.cuts[source, target] or source in self.down or target in self.down)

    def latency(self, source, target):
        return self._latency * (0.5 + self.random.random()) + self.delays[source, target]

    def send(self, source, target, arrive, patience=float("inf")):
        """Call `arrive` once a packet has got through, unless that takes longer than `patience`."""

        def attempt(left):
            if self.passes(source, target):
                arrive()
            elif left > 0:
                self.scheduler.after(RETRY_SECONDS, partial(attempt, left - RETRY_SECONDS))

        self.scheduler.after(self.latency(source, target), partial(attempt, patience))

    async def connect(self, process, address):
        answer, ours = asyncio.get_running_loop().create_future(), Socket(self, process)

        def arrive():
            if accepted := (listener := self.listeners.get(address)) and not answer.done():
                ours.peer = theirs = Socket(self, listener.process)
                theirs.peer = ours
                listener.waiting.append(theirs)
                listener.reader.check()
            self.send(address.host, process.host, partial(settle, answer, accepted), 10)

        self.send(process.host, address.host, arrive, 10)
        try:
            if await answer:
                return ours
            raise ConnectionRefusedError(errno.ECONNREFUSED, "Connection refused")
        except BaseException:
            ours.close()
            raise


def settle(future, result):
    if not future.done():
        future.set_result(result)


class Readiness:
    """A loop's callback, which is called for as long as `ready()` holds."""

    def __init__(self, ready):
        self._ready, self._watcher, self._due = ready, None, False

    def watch(self, loop, callback, arguments):
        self._watcher = loop, partial(callback, *arguments), contextvars.copy_context()
        self.check()

    def unwatch(self):
        self._watcher = None

    def check(self):
        if self._watcher and not self._due and self._ready():
            self._due, (loop, _, context) = True, self._watcher
            loop.call_soon(self._fire, context=context)

    def _fire(self):
        self._due = False
        if self._watcher and self._ready():
            self._watcher[1]()
            self.check()


class Endpoint:
    """The parts of a socket's interface that mean nothing here."""

    family = socket.AF_INET

    def __init__(self, network, process):
        self.network, self.process, self.host = network, process, process.host
        self.closed = False
        network.open[self] = None

    def fileno(self):
        return self

    def setblocking(self, flag):
        pass

    def setsockopt(self, *option):
        pass

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()

    def close(self):
        self.closed = True
        self.network.open.pop(self, None)


class Listener(Endpoint):
    def __init__(self, network, process, port):
        super().__init__(network, process)
        self.waiting, self._address = deque(), (process.host, port)
        self.reader = Readiness(lambda: self.waiting)
        network.listeners[self._address] = self

    def getsockname(self):
        return self._address

    def accept(self):
        if not self.waiting:
            raise BlockingIOError
        sock = self.waiting.popleft()
        return sock, sock.getpeername()

    def close(self):
        if not self.closed:
            super().close()
            del self.network.listeners[self._address]
            for sock in self.waiting:
                sock.close()


class Socket(Endpoint):
    """What it sends arrives in order, in pieces of any size, while the peer's window has room."""

    def __init__(self, network, process):
        super().__init__(network, process)
        self.peer = None
        self.reader = Readiness(self.readable)
        self.writer = Readiness(lambda: self._unread < network.window or self._ending)
        self._arrived, self._ending = bytearray(), None  # FIN or RESET, once that has arrived
        self._sent, self._travelling = deque(), False
        self._unread = 0  # bytes that it has sent, and its peer has yet to read

    def getsockname(self):
        return self.host, 1

    def getpeername(self):
        return self.peer.host, 1

    def readable(self, timeout=0):
        return bool(self._arrived or self._ending)

    def sendmsg(self, views):
        room = self.network.window - self._unread
        if room <= 0 and not self._ending:
            raise BlockingIOError
        data = b"".join(views)
        if not self._ending:  # or they go nowhere, and the reader will find out why
            self._unread += len(data := data[:room])
            self._dispatch(data)
        return len(data)

    def recv_into(self, view):
        return self.recvmsg_into([view])[0]

    def recvmsg_into(self, views):
        if not self._arrived and self._ending == RESET:
            raise ConnectionResetError(errno.ECONNRESET, "Connection reset by peer")
        if not self._arrived and not self._ending:
            raise BlockingIOError
        total = 0
        for view in views:
            count = min(len(view), len(self._arrived) - total)
            view[:count] = self._arrived[total : total + count]
            total += count
        del self._arrived[:total]
        self.peer._unread -= total
        self.peer.writer.check()
        return (total,)

    def close(self):
        if not self.closed:
            super().close()
            if self.peer:
                self._dispatch(FIN)

    def vanish(self):
        """Its host has lost power, and with it whatever had yet to leave."""
        super().close()
        self._sent.clear()

    def reset(self):
        """Something between the two ends drops the connection, and tells them both."""
        for end in self, self.peer:
            end._sent.clear()
            end._receive(RESET)

    def _dispatch(self, item):
        self._sent.append(item)
        if not self._travelling:
            self._travelling = True
            self.network.send(self.host, self.peer.host, self._arrive)

    def _arrive(self):
        random, sent, self._travelling = self.network.random, self._sent, False
        while sent:
            item = sent.popleft()
            if isinstance(item, bytes) and random.random() < 0.05:
                half = max(int(len(item) * random.random()), 1)
                self.peer._receive(item[:half])
                rest, self._sent = [item[half:], *sent], deque()
                for each in rest:
                    self._dispatch(each)
                return
            self.peer._receive(item)

    def _receive(self, item):
        if self.closed and isinstance(item, bytes):
            self.network.send(self.host, self.peer.host, partial(self.peer._receive, RESET))
        elif isinstance(item, bytes) and not self._ending:
            self._arrived += item
        elif not isinstance(item, bytes):
            self._ending = self._ending or item
        self.reader.check()
        self.writer.check()
