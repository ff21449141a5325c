"""Servers and workers as processes, for tests to kill and freeze. As a module, it is a worker."""

import ast
import asyncio
import subprocess
import sys

import psutil

import aps
from aps.base.processes import python, start_servers
from tests.support.jobs import ones, zeros


async def server_process(family, *arguments):
    [address] = await asyncio.to_thread(start_servers, family, [arguments])
    return family.children[-1], address


async def worker_process(family, address, size, **options):
    """A worker that has joined, whose gradient is all ones."""
    command = python(__name__, address, str(size), repr(options))
    worker = family.spawn(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
    assert await answer(worker, "start()") == "None"
    return worker


async def answer(worker, expression):
    """What `ps.expression` gives or raises in the worker."""
    worker.stdin.write(f"{expression}\n".encode())
    return (await asyncio.to_thread(worker.stdout.readline)).decode().strip()


def gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


if __name__ == "__main__":
    size, options = int(sys.argv[2]), ast.literal_eval(sys.argv[3])
    ps = aps.blocking.Client(zeros(size), ones(size), address=sys.argv[1], **options)
    for line in sys.stdin:
        try:
            print(eval(f"ps.{line}"), flush=True)
        except aps.ApsError as error:
            print(repr(error), flush=True)
