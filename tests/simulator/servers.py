"""A simulated job's servers, with a supervisor that starts each again when it has exited."""

from aps.base.address import Address, parse
from aps.base.errors import ApsError, UnavailableError
from aps.server import Server
from aps.serverside.settings import Offer
from tests.simulator.ledger import Violation
from tests.simulator.process import Process

PORT = 7000


class Host:
    """One server's machine."""

    def __init__(self, world, name, *, lent=False):
        self.world, self.name, self.lent = world, name, lent
        self.process = self.server = None
        self.leaving = False  # it has had SIGTERM
        self.drained = False  # `aps drain` has asked for it
        self.heir = None  # the process that it was feeding then

    @property
    def roles(self):
        return getattr(self.server, "roles", None) if self.process.alive else None

    @property
    def primary(self):
        return self.roles and self.roles.primary

    @property
    def backup(self):
        return self.roles and self.roles.backup

    def start(self):
        self.world.trace(f"starts {self.name}")
        self.world.network.down.discard(self.name)
        self.process, self.server, self.leaving = Process(self.world, self.name), None, False
        self.drained = False
        self.process.run(self._serve()).add_done_callback(self.world.on_task_done)

    def kill(self, *, power=False):
        if self.process.alive:
            if not self.is_dispensable():
                self.world.excuse_loss(f"{self.name} had the only copy")
            self._end(power)

    def terminate(self):
        if self.roles and not self.leaving:
            fed = self.primary and self.primary.feed.live and self.fed()
            self.leaving, self.heir = True, fed and (fed, fed.process)
            self.process.call(self.server.stop)

    def is_dispensable(self):
        """Does another server surely hold all that this one has acknowledged?"""
        if not (self.roles and (self.roles.full or self.is_about_to_hold())):
            return True
        others = [host for host in self.world.hosts if host is not self and not host.leaving]
        if backup := self.backup:
            fed = any(h.primary and h.primary.feed.live and h.fed() is self for h in others)
            return fed and not backup.stream.closed
        ours, fed = self.primary, self.fed()
        if any(
            h.primary and h.primary.instance == ours.instance and h.primary.epoch > ours.epoch
            for h in others
        ):
            return True
        listed = ours.feed.live and self.server.election.backed_up
        return bool(listed and fed in others and fed.backup and fed.backup.whole)

    def is_about_to_hold(self):
        """The lead may have decided on a move that gives it a share."""
        return bool((staging := self.server.store.staging) and staging.ready)

    def fed(self):
        """The host of this primary's backup."""
        node = self.primary.feed.node
        running = (host for host in self.world.hosts if host.roles and host.server.election)
        return next((h for h in running if h.server.election.presence.node.number == node), None)

    def _end(self, power=False):
        self.process.kill(power=power)
        if folder := self.server and self.server._folder:
            folder.close()  # its lock
        if power:
            self.world.network.down.add(self.name)
        self.world.scheduler.after(self.world.random.uniform(0.1, 4 if power else 2), self.start)

    async def _serve(self):
        world, scenario, failure = self.world, self.world.scenario, None
        lead = None if scenario.etcd else Address(world.hosts[0].name, PORT)
        self.server = Server(
            self.name,
            PORT,
            advertise=self.name,
            insecure=True,
            max_memory=10**7,
            evict_after=scenario.evict_after,
            checkpoint_dir=not self.lent
            and scenario.folder
            and world.folder / (self.name if scenario.folder == "own" else "job"),
            checkpoint_every=5,
            join=parse(world.address) if scenario.etcd else None,
            shards=scenario.shards,
            backups=scenario.backups,
            offer=Offer("lent", lead) if self.lent else None,
        )
        try:
            async with self.server:
                try:
                    await self.server.wait()
                except ApsError as error:
                    failure = error
                self._judge_exit(failure)
        except ApsError as error:  # it couldn't start
            if not isinstance(error, UnavailableError) and not world.damaged:
                raise
            failure = error
        world.trace(f"exits with {failure!r}" if failure else "exits with status 0")
        self._end()

    def _took_over_saved(self):
        return self.primary and self.primary._inherited_saved

    def _judge_exit(self, failure):
        """The ledger holds it to status 0: a loss is excused only if the manual allows it."""
        went_back = self.world.revived or self.world.etcd_forgot
        unfit = went_back and "old copy of its shard" in str(failure)  # and so is its backup's
        dismissed = not failure and self.server._over  # it wasn't a founder, and the lead has gone
        if not (self.leaving or unfit or dismissed or self.drained or self.server.drained):
            raise Violation(f"{self.name} exited unasked, with {failure!r}")
        if failure and self.world.scenario.promise == "clean exits" and self._took_over_saved():
            return  # it can't know that its last writes never returned, so the ledger checks that
        if unfit or (failure and not self.is_dispensable()):
            self.world.excuse_loss(f"{self.name} has said that it lost its shard")
        elif not self.world.scenario.folder and not self.is_dispensable():
            host, process = self.heir or (None, None)
            if not (process and process.alive and not host.leaving):
                self.world.excuse_loss(f"{self.name} had no folder and no backup")
