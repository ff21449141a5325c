"""What can go wrong. Each returns what it did, for the trace, or None if it can't be done now.

One that waits for its moment returns None, and calls `note_fault` when it strikes.
"""

import contextlib
import os
import pickle

from aps.base.access import Access
from aps.base.address import Address, Place
from aps.base.errors import ApsError
from aps.clientside.admin import ask_once
from aps.protocol import frames
from aps.protocol.messages import Drain
from tests.simulator import etcd
from tests.simulator.network import Socket
from tests.simulator.process import Process
from tests.simulator.servers import PORT

FAULTS = {}


def fault(name, weight=1.0):
    def register(function):
        FAULTS[name] = function, weight
        return function

    return register


def lasting(world, begin, end, longest=6.0):
    """Most are brief, and some outlast a lease or a feed's patience."""
    seconds = round(0.001 + longest * world.random.random() ** 3, 3)
    begin()
    world.later(seconds, end)
    return f"for {seconds} s"


def when(world, condition, strike, patience=3.0):
    """For a moment so brief that chance would seldom hit it."""
    if condition():
        strike()
    elif patience > 0:
        pause = max(world.scenario.latency, 0.002)
        world.later(pause, lambda: when(world, condition, strike, patience - pause))


def a_link(world):
    """Between two machines that talk."""
    near = world.random.choice([*world.hosts, *world.programs]).name
    far = [host.name for host in world.hosts if host.name != near] + [etcd.HOST] * bool(world.etcd)
    return tuple(world.random.sample([near, world.random.choice(far or ["nobody"])], 2))


def counted(world, counter, links, amount=1, longest=6.0):
    changes = dict.fromkeys(links, amount)
    return lasting(
        world, lambda: counter.update(changes), lambda: counter.subtract(changes), longest
    )


def a_server(world, wanted=lambda host: True):
    hosts = [host for host in world.hosts if host.process.alive and wanted(host)]
    return world.random.choice(hosts) if hosts else None


def a_program(world):
    program = world.random.choice(world.programs)
    return program if program.process.alive else None


def partial_writes(world):
    """The kinds of the writes of which a primary has only a part."""
    tables = (t for h in world.hosts if h.primary for t in h.server.store.tables.values())
    return {cursor.kind for table in tables for cursor in table.cursors.values() if cursor.block}


@fault("jitter", 2)
def jitter(world):
    link = a_link(world)
    return f"{link} {counted(world, world.network.delays, [link], 2**-6, 1)}"


@fault("delay")
def delay(world):
    link, seconds = a_link(world), world.random.choice([0.125, 0.5, 1])
    return f"{link} by {seconds} s {counted(world, world.network.delays, [link], seconds)}"


@fault("cut")
def cut(world):
    link = a_link(world)
    return f"{link} {counted(world, world.network.cuts, [link, link[::-1]])}"


@fault("one way")
def one_way(world):
    link = a_link(world)
    return f"{link} {counted(world, world.network.cuts, [link])}"


@fault("isolate", 0.5)
def isolate(world):
    names = [each.name for each in (*world.hosts, *world.programs)]
    name = world.random.choice(names)
    links = [link for other in (*names, etcd.HOST) for link in ((name, other), (other, name))]
    return f"{name} {counted(world, world.network.cuts, links)}"


@fault("reset", 2)
def reset(world):
    if connected := [sock for sock in world.network.open if isinstance(sock, Socket) and sock.peer]:
        (sock := world.random.choice(connected)).reset()
        return f"a connection between {sock.host} and {sock.peer.host}"
    return None


@fault("garbage", 0.5)
def garbage(world):
    """A stranger sends what is no frame, or a frame whose message is a pickle."""
    host, random, stranger = (
        world.random.choice(world.hosts),
        world.random,
        Process(world, "stranger"),
    )
    body = random.choice([random.randbytes(40), pickle.dumps(os.getpid)])
    header = frames.pack(frames.MESSAGE, 0, 0, 0, 0, random.choice([len(body), 2**31]), 0)
    data = random.choice([b"", frames.PREAMBLE, frames.PREAMBLE + header]) + body

    async def send():
        try:
            (await stranger.connect(Address(host.name, PORT))).sendmsg([data])
        except ConnectionRefusedError:
            return

    stranger.run(send())
    world.later(0.5, stranger.kill)
    return f"to {host.name}"


@fault("kill worker", 0.6)
def kill_worker(world, program=None, away=(0.1, 2)):
    if program := program or a_program(world):
        program.process.kill()
        world.later(world.random.uniform(*away), lambda: world.start(program))
    return program and program.name


@fault("kill writer", 0.4)
def kill_writer(world):
    """As soon as a server has only a part of some write."""

    def strike():
        if (worker := world.random.choice(world.workers)).process.alive:
            world.note_fault("kill writer", kill_worker(world, worker))

    when(world, lambda: partial_writes(world), strike, 0.3)


@fault("freeze worker", 0.5)
def freeze_worker(world):
    if program := a_program(world):
        return f"{program.name} {lasting(world, program.process.freeze, program.process.thaw)}"
    return None


@fault("busy worker", 0.5)
def busy_worker(world):
    """Its own loop stands still, and its heartbeats' thread goes on."""
    if program := a_program(world):
        loop = program.process.loop
        return f"{program.name} {lasting(world, loop.pause, loop.resume, 3)}"
    return None


@fault("kill server", 0.5)
def kill_server(world, *, power=False):
    settled = not world.scenario.promise or world.is_backed_up()
    if host := settled and a_server(world, lambda host: host.is_dispensable()):
        host.kill(power=power)
    return host and host.name


@fault("power cut", 0.3)
def power_cut(world):
    return kill_server(world, power=True)


@fault("lose shard", 0.1)
def lose_shard(world):
    if host := a_server(world):
        host.kill(power=world.random.random() < 0.3)
    return host and host.name


@fault("freeze server", 0.6)
def freeze_server(world):
    if host := a_server(world):
        return f"{host.name} {lasting(world, host.process.freeze, host.process.thaw)}"
    return None


@fault("sigterm", 0.5)
def sigterm(world):
    def has_a_way_out(host):
        return world.scenario.folder or not host.primary or host.primary.feed.live

    if host := a_server(
        world, lambda host: host.roles and not host.leaving and has_a_way_out(host)
    ):
        host.terminate()
    return host and host.name


@fault("rolling restart", 0.3)
def rolling_restart(world):
    """A backup is restarted, and then its primary, while the next backup is catching up."""
    settled = world.scenario.backups and world.is_backed_up()
    if host := settled and a_server(world, lambda host: host.primary and host.primary.feed.live):

        def catching_up():
            return host.primary and host.primary.feed.live and not host.primary.feed.whole

        def restart(server):
            if server and server.roles and not server.leaving:
                world.note_fault("rolling restart", f"SIGTERM to {server.name}")
                server.terminate()

        restart(host.fed())
        when(world, catching_up, lambda: restart(host))


@fault("sigterm all", 0.1)
def sigterm_all(world):
    for host in world.hosts if world.scenario.folder else ():
        world.later(0.05 * world.random.random(), host.terminate)
    return world.scenario.folder and "servers"


@fault("preemption", 0.2)
def preemption(world):
    """The learner dies in a send_param, and the servers get SIGTERM. They come back before it."""
    learner = next((program for program in world.programs if program.name == "learner"), None)

    def strike():
        if learner.process.alive:
            world.note_fault("preemption", kill_worker(world, learner, away=(4, 8)))
            sigterm_all(world)

    if learner and world.scenario.folder:
        when(world, lambda: frames.ASSIGN in partial_writes(world), strike, 1)


@fault("drain", 0.5)
def drain(world):
    """Mostly of a lent server, which comes back and so joins again."""
    lent = world.random.random() < 0.9 or bool(world.scenario.promise)

    async def ask(host, process):
        with contextlib.suppress(ApsError):
            await ask_once(Place(Address(host.name, PORT)), Access(), Drain(), 3)
        process.kill()

    def is_drainable(host):
        return host.lent == lent and host.primary and host.primary.has_share and not host.leaving

    if host := a_server(world, is_drainable):
        host.drained = True
        (operator := Process(world, "operator")).run(ask(host, operator))
    return host and host.name


STAGES = {
    "staged": lambda store: store.staging and not store.frozen,
    "cut": lambda store: any(f.hold.moving for t in store.tables.values() for f in t.fences),
    "frozen": lambda store: store.frozen,
    "ready": lambda store: store.staging and store.staging.ready,
}


@fault("mid-move", 0.7)
def mid_move(world):
    """One of the run's other faults, as soon as some server is at that stage of a move."""
    stage = world.random.choice(list(STAGES))
    kinds = [kind for kind in world.scenario.faults if kind != "mid-move"]

    def reached():
        return any(host.primary and STAGES[stage](host.server.store) for host in world.hosts)

    def strike():
        if not world.calm and (done := FAULTS[kind := world.random.choice(kinds)][0](world)):
            world.note_fault("mid-move", f"{kind} when {stage}: {done}")

    when(world, reached, strike)


@fault("full disk", 0.5)
def full_disk(world):
    def change(by):
        world.disk_full += by

    return lasting(world, lambda: change(1), lambda: change(-1))


@fault("slow disk", 0.5)
def slow_disk(world):
    def change(by):
        world.disk_seconds += by

    return lasting(world, lambda: change(0.25), lambda: change(-0.25))


@fault("torn write", 0.1)
def torn_write(world):
    """The power goes in the middle of a server's next checkpoint."""

    def strike():
        if not world.calm:
            world.note_fault("torn write", host.name)
            host.kill(power=True)

    if host := a_server(world, lambda host: host.primary):
        host.process.on_disk_call = strike


@fault("damaged file", 0.05)
def damaged_file(world):
    """Only ever one, so that an older checkpoint is left to go back to."""
    manifests = sorted(world.folder.glob("*/checkpoint-*/manifest.json"))
    if world.damaged or len({path.parent.name for path in manifests}) < 3:
        return None
    path = world.random.choice(
        sorted(max(manifests, key=lambda m: m.parent.name).parent.glob("[!.]*"))
    )
    os.truncate(path, path.stat().st_size // 2)
    os.utime(path, ns=(1, 1))
    world.damaged = True
    return str(path)


@fault("etcd stalls", 0.5)
def etcd_stalls(world):
    def change(by):
        world.etcd.stalled += by

    return lasting(world, lambda: change(1), lambda: change(-1))


@fault("etcd empty", 0.2)
def etcd_empty(world, saved=None):
    world.etcd.come_back(saved, bump=(bump := world.random.random() < 0.5))
    world.forget_etcd()
    return "at a higher revision" if bump else "at a lower revision"


@fault("etcd old", 0.2)
def etcd_old(world):
    return etcd_empty(world, world.random.choice(world.etcd_copies))
