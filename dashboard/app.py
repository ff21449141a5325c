"""The web server. Each snapshot is encoded once, however many pages are open."""

import asyncio
import contextlib
import socket
import ssl
import time
from collections.abc import Iterable

import msgspec
from aiohttp import web

from aps.dashboard.guard import guard
from aps.dashboard.history import History
from aps.dashboard.metrics import exposition
from aps.dashboard.page import Page
from aps.dashboard.snapshot import Snapshot
from aps.dashboard.watcher import PATIENCE, Watcher

RESEND_SECONDS = 300.0  # a page only appends, so this is what bounds its memory


class Dashboard:
    """The page, the report, the status and the metrics, over HTTP.

    Each snapshot is given to `publish`. Every route answers from the latest snapshot and the
    history, so no request reaches the job's servers.
    """

    def __init__(self, first: Snapshot) -> None:
        self._history, self._page = History(), Page()
        self._published = asyncio.Event()
        self._count = 0
        self.publish(first)

    def publish(self, snapshot: Snapshot) -> None:
        self._snapshot, self._count = snapshot, self._count + 1
        self._update = _json({"snapshot": snapshot, "point": self._history.add(snapshot)})
        published, self._published = self._published, asyncio.Event()
        published.set()

    async def serve(
        self,
        sock: socket.socket,
        names: Iterable[str],
        token: str | None,
        tls: ssl.SSLContext | None,
    ) -> web.AppRunner:
        app = web.Application(middlewares=[guard(sock.getsockname()[0], names, token)])
        routes = {
            "": self._index, "report.html": self._report, "api/status": self._status,
            "metrics": self._metrics, "_run": self._run, "_updates": self._updates,
        }  # fmt: skip
        for prefix in "/", "/{key:[0-9a-f]{32}}/":  # the page's own links are relative
            app.add_routes(web.get(prefix + path, handler) for path, handler in routes.items())
        app.router.add_get("/{key:[0-9a-f]{32}}", self._add_slash)
        runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.1)
        await runner.setup()
        await web.SockSite(runner, sock, ssl_context=tls).start()
        return runner

    async def _add_slash(self, request: web.Request) -> web.Response:
        raise web.HTTPFound(f"{request.match_info['key']}/")

    async def _index(self, request: web.Request) -> web.Response:
        return self._html(live=True)

    async def _report(self, request: web.Request) -> web.Response:
        return self._html(live=False)

    async def _status(self, request: web.Request) -> web.Response:
        return web.json_response(self._snapshot, dumps=_json)

    async def _run(self, request: web.Request) -> web.Response:
        """It waits for a snapshot, so that a report saved as a job ends shows how it ended."""
        await self._published.wait()
        return web.json_response(self._history.run(self._snapshot), dumps=_json)

    async def _metrics(self, request: web.Request) -> web.Response:
        kind = "text/plain; version=0.0.4; charset=utf-8"
        return web.Response(body=exposition(self._snapshot), headers={"Content-Type": kind})

    async def _updates(self, request: web.Request) -> web.WebSocketResponse:
        """A WebSocket, since a browser allows only six event streams to one server."""
        page = web.WebSocketResponse(compress=False, heartbeat=30, max_msg_size=1024)
        await page.prepare(request)
        async with asyncio.TaskGroup() as group:  # if sending fails, so does this request
            sending = group.create_task(self._send_updates(page))
            async for _ in page:
                pass
            sending.cancel()
        return page

    async def _send_updates(self, page: web.WebSocketResponse) -> None:
        sent, resend = 0, 0.0
        with contextlib.suppress(ConnectionError):
            while True:
                whole = self._count != sent + 1 or time.monotonic() > resend  # or it fell behind
                sent, published = self._count, self._published
                if whole:
                    resend = time.monotonic() + RESEND_SECONDS
                    await page.send_str(_json({"run": self._history.run(self._snapshot)}))
                else:
                    await page.send_str(self._update)
                await published.wait()

    def _html(self, *, live: bool) -> web.Response:
        page = self._page.render(self._history.run(self._snapshot), live=live)
        return web.Response(text=page, content_type="text/html")


async def serve(
    watcher: Watcher,
    sock: socket.socket,
    names: Iterable[str],
    token: str | None,
    tls: ssl.SSLContext | None,
) -> None:
    """Until it is cancelled."""
    async with watcher, contextlib.aclosing(watcher.follow()) as snapshots:
        dashboard = Dashboard(await anext(snapshots))
        runner = await dashboard.serve(sock, names, token, tls)
        try:
            async for snapshot in snapshots:
                dashboard.publish(snapshot)
        finally:  # open pages keep the last snapshot, so let it say how the job ended
            dashboard.publish(await watcher.look(PATIENCE))
            await runner.cleanup()


def _json(value: object) -> str:
    return msgspec.json.encode(value).decode()
