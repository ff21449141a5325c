"""Who may read the dashboard. Any web page can make a browser ask a server on loopback."""

import hmac
import ipaddress
import os
import socket
from collections.abc import Iterable

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from aps.base.access import dashboard_key


def guard(listening: str, names: Iterable[str], token: str | None) -> Middleware:
    """Refuse a missing key, another site's script, and a foreign name, as DNS rebinding brings."""
    local = ipaddress.ip_address(listening).is_loopback
    ours = {"localhost", *([] if local else [socket.gethostname()]), *names}
    ours = {name.strip().lower() for name in ours}

    def is_ours(host: str) -> bool:
        try:
            return host in ours or ipaddress.ip_address(host).is_loopback or not local
        except ValueError:
            return False

    @web.middleware
    async def check(request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            host = request.url.host or ""
        except ValueError:
            raise web.HTTPBadRequest(text="The Host header is malformed.\n") from None
        if not is_ours(host):
            raise web.HTTPForbidden(
                text=f"This dashboard doesn't answer to the name {host!r}. If that is this "
                "machine's or a proxy's, pass it to `aps dashboard --allow-host`.\n"
            )
        origin = request.headers.get("Origin")
        if origin and origin.partition("://")[2].lower() != request.host.lower():
            raise web.HTTPForbidden(text="Other sites' pages may not read this dashboard.\n")
        if token and not _has_key(request, token):
            raise web.HTTPUnauthorized(
                text="This job has a token. Use the link that `aps status` prints, or send its "
                "last part as `Authorization: Bearer`.\n",
                headers={"WWW-Authenticate": "Bearer"},
            )
        response = await handler(request)
        if not response.prepared:
            response.headers["Cache-Control"] = "no-store"
            response.headers["X-Content-Type-Options"] = "nosniff"
            response.headers["Referrer-Policy"] = "no-referrer"
        return response

    return check


def _has_key(request: web.Request, token: str) -> bool:
    bearer = request.headers.get("Authorization", "").partition(" ")[2].strip()
    given = os.fsencode(request.match_info.get("key") or bearer)
    return any(hmac.compare_digest(given, os.fsencode(k)) for k in (dashboard_key(token), token))
