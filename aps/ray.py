"""A job's servers, as actors across a Ray cluster."""

import asyncio
import concurrent.futures
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Self

import ray

from aps.base import limits
from aps.base.access import Access
from aps.base.address import Address, is_loopback, parse_one
from aps.base.errors import ApsError, UnavailableError, UsageError
from aps.base.loops import LoopThread, run_on_thread
from aps.base.machine import allow_many_connections
from aps.clientside import options, resizing
from aps.spec import plugins

__all__ = ["Cluster"]


class Cluster:
    """Servers spread over the nodes, from `start()` to `stop()` or for the length of a `with`.

    `plugins` name modules or files that every node has. `actor_options` are Ray's.
    """

    def __init__(
        self,
        servers: int = 1,
        *,
        device: str = "cpu",
        plugins: str | Iterable[str] = (),
        checkpoint_dir: str | Path | None = None,
        token: str | None = None,
        insecure: bool = False,
        timeout: float = 120.0,
        actor_options: Mapping[str, Any] | None = None,
    ) -> None:
        self._servers = limits.whole("servers", servers, 1)
        limits.at_most(servers, limits.SERVERS, "servers", "use fewer")
        if device not in ("cpu", "cuda"):
            raise UsageError(f'device must be "cpu" or "cuda", since Ray picks the GPU: {device!r}')
        self._device = "cuda:0" if device == "cuda" else device
        self._plugins = [plugins] if isinstance(plugins, str) else list(map(str, plugins))
        self._token = Access.of(None, token).token
        self._public = options.flag("insecure", insecure) or bool(self._token)
        self._folder = None
        if checkpoint_dir is not None:
            self._folder = limits.path("checkpoint_dir", checkpoint_dir).expanduser().absolute()
        self._timeout = limits.number("timeout", timeout, 0)
        needs = {"num_cpus": 1, "num_gpus": int(device == "cuda"), "scheduling_strategy": "SPREAD"}
        self._options: dict[str, Any] = {**needs, **(actor_options or {})}
        self._actors: list[Any] = []
        self._addresses: list[str] = []

    @property
    def address(self) -> str:
        """The job's address, for `Client(address=…)` in any task or actor."""
        if not self._addresses:
            raise UsageError("this cluster isn't running; use it in a `with`, or start() it")
        return ",".join(self._addresses)

    def start(self) -> str:
        """Start the servers, and return the job's address."""
        if self._actors:
            raise UsageError("this cluster is already running")
        if not ray.is_initialized():
            raise UsageError("Ray isn't running here; call ray.init() first")
        self._require_reachable()
        self._actors = [self._new_actor() for _ in range(self._servers)]
        try:
            self._addresses = self._serve(self._actors)
            run_on_thread(resizing.introduce(self._addresses, Access(self._token)))
        except BaseException:
            self.stop()
            raise
        return self.address

    def add_server(self) -> str:
        """Start one more server, and return its address once the shares are equal again."""
        lead, access = parse_one(self.address.split(",")[0]), Access(self._token)
        limits.at_most(len(self._actors) + 1, limits.SERVERS, "servers", "use fewer")
        run_on_thread(resizing.begin_job(lead, access))
        actor = self._new_actor()
        try:
            [address] = self._serve([actor], lead)
            self._actors.append(actor)
            self._addresses.append(address)
            run_on_thread(resizing.await_share(lead, parse_one(address), access))
        except ApsError:
            self._remove(actor)
            raise
        return address

    def remove_server(self, address: str) -> None:
        """Share that server's part out equally among the others, and stop it."""
        index, access = resizing.removable(address, self.address), Access(self._token)
        run_on_thread(resizing.remove(self._addresses, index, access))
        ray.get(self._actors[index].close.remote())
        self._remove(self._actors[index])

    def stop(self) -> None:
        actors, self._actors, running = self._actors, [], bool(self._addresses)
        self._addresses = []
        try:
            if running:  # in good order first, so that clients hear that the job is over
                closing = [actor.close.remote() for actor in actors]
                if self._folder:
                    ray.get(closing)  # raises if the last checkpoint fails
                ray.wait(closing, num_returns=len(closing), timeout=self._timeout)
        finally:
            for actor in actors:
                ray.kill(actor)

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def _require_reachable(self) -> None:
        hosts = {node["NodeManagerAddress"] for node in ray.nodes() if node["Alive"]}
        if len(hosts) > 1 and not self._public and not all(map(is_loopback, hosts)):
            raise UsageError(
                "these nodes must reach the servers over the network, where anyone could read and "
                "change the model; pass token=, or insecure=True if you trust it"
            )

    def _new_actor(self) -> Any:
        return ray.remote(_Shard).options(**self._options).remote()

    def _remove(self, actor: Any) -> None:
        if actor in self._actors:
            del self._addresses[index := self._actors.index(actor)], self._actors[index]
        ray.kill(actor)

    def _serve(self, actors: list[Any], lead: Address | None = None) -> list[str]:
        settings = self._device, self._plugins, self._public, self._token, self._folder, lead
        starting = [actor.serve.remote(*settings) for actor in actors]
        try:
            addresses: list[str] = ray.get(starting, timeout=self._timeout)
        except ray.exceptions.GetTimeoutError:
            raise UnavailableError(
                f"Ray didn't start {len(actors)} servers with {self._options} in "
                f"{self._timeout:g} s; add nodes, or ask for less with actor_options="
            ) from None
        except ray.exceptions.RayTaskError as error:
            if isinstance(error.cause, ApsError):
                raise error.cause from None
            raise
        self._require_reachable()  # an autoscaler may have added a node for them
        return addresses


class _Shard:
    """The actor. Its server has a thread of its own, with uvloop."""

    def serve(
        self,
        device: str,
        modules: Sequence[str],
        public: bool,
        token: str | None,
        folder: Path | None,
        lead: Address | None,
    ) -> str:
        from aps.server import Server
        from aps.serverside.settings import Offer

        allow_many_connections()
        host = ray.util.get_node_ip_address() if public else "127.0.0.1"
        rules = [rule for name in modules for rule in plugins.load(name)]
        listening = concurrent.futures.Future[str]()

        async def run() -> None:
            async with Server(
                host,
                device=device,
                rules=rules,
                insecure=public,
                access=Access(token),
                checkpoint_dir=folder,
                offer=Offer("added", lead) if lead else None,
            ) as server:
                self._stop = partial(asyncio.get_running_loop().call_soon_threadsafe, server.stop)
                listening.set_result(str(server.address))
                await server.wait()

        self._running = LoopThread("aps-server").submit(run())
        either: list[concurrent.futures.Future[Any]] = [listening, self._running]
        address: str = next(concurrent.futures.as_completed(either)).result()
        return address

    def close(self) -> None:
        self._stop()
        self._running.result()
