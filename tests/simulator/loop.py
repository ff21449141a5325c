"""Virtual time. Many event loops share one queue, and the clock jumps to whatever is next."""

import asyncio
import heapq
import itertools
from collections import deque


class Scheduler:
    def __init__(self):
        self.now = 0.0
        self.steps = 0
        self.halted = False
        self.due = deque()  # pairs of a loop and its work, for this moment
        self._timers, self._order = [], itertools.count()

    def push(self, when, loop, work):
        heapq.heappush(self._timers, (when, next(self._order), loop, work))

    def after(self, seconds, call):
        """For the world's own business, which belongs to no process."""
        self.push(self.now + seconds, None, call)

    def run(self):
        due, timers = self.due, self._timers
        try:
            while (due or timers) and not self.halted:
                if due:
                    loop, work = due.popleft()
                else:
                    when, _, loop, work = heapq.heappop(timers)
                    self.now = max(self.now, when)
                self.steps += 1
                asyncio._set_running_loop(loop)
                if loop is None:
                    work()
                elif loop.dead or work._cancelled:
                    continue
                elif loop.paused:
                    loop.backlog.append(work)
                else:
                    work._run()
        finally:
            asyncio._set_running_loop(None)


class Loop(asyncio.AbstractEventLoop):
    """One thread's. While it is paused its work waits, and once it is dead its work is dropped."""

    def __init__(self, scheduler, on_error, executor):
        self.dead, self.paused, self.backlog = False, 0, []
        self.tasks = []  # held, since a dead process must not run its `finally` blocks
        self._scheduler, self._on_error, self._executor = scheduler, on_error, executor
        self._crowded = 64

    def pause(self):
        self.paused += 1

    def resume(self):
        self.paused -= 1
        if not self.paused:
            self._scheduler.due.extend((self, handle) for handle in self.backlog)
            self.backlog.clear()

    def time(self):
        return self._scheduler.now

    def call_at(self, when, callback, *arguments, context=None):
        self._scheduler.push(
            when, self, handle := asyncio.Handle(callback, arguments, self, context)
        )
        return handle

    def call_later(self, delay, callback, *arguments, context=None):
        return self.call_at(self._scheduler.now + delay, callback, *arguments, context=context)

    def call_soon(self, callback, *arguments, context=None):
        handle = asyncio.Handle(callback, arguments, self, context)
        self._scheduler.due.append((self, handle))
        return handle

    call_soon_threadsafe = call_soon

    def create_future(self):
        return asyncio.Future(loop=self)

    def create_task(self, coroutine, **options):
        if len(self.tasks) > self._crowded:
            self.tasks = [task for task in self.tasks if not task.done()]
            self._crowded = 2 * len(self.tasks) + 64
        self.tasks.append(task := asyncio.Task(coroutine, loop=self, **options))
        return task

    def run_in_executor(self, executor, work, *arguments):
        return asyncio.wrap_future((executor or self._executor).submit(work, *arguments), loop=self)

    # A simulated socket is its own descriptor.
    def add_reader(self, sock, callback, *arguments):
        sock.reader.watch(self, callback, arguments)

    def remove_reader(self, sock):
        sock.reader.unwatch()

    def add_writer(self, sock, callback, *arguments):
        sock.writer.watch(self, callback, arguments)

    def remove_writer(self, sock):
        sock.writer.unwatch()

    def call_exception_handler(self, context):
        if not self.dead:
            self._on_error(context)

    def get_debug(self):
        return False

    def is_running(self):
        return True

    def is_closed(self):
        return False
