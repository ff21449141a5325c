"""TLS, behind the few calls that a stream makes of its socket."""

import asyncio
import contextlib
import socket
import ssl
from collections.abc import Sequence

from aps.base.address import Address
from aps.base.errors import AuthError
from aps.protocol import frames
from aps.protocol.messages import Refusal

RECORD = 16 * 1024
HANDSHAKE = b"\x16"  # how a TLS client begins


class Secure:
    def __init__(self, sock: ssl.SSLSocket) -> None:
        self.sock = sock

    def sendmsg(self, views: Sequence[bytes | memoryview]) -> int:
        """One record. After "would block", the next call must begin with the same bytes."""
        data: bytes | memoryview | bytearray = views[0]
        if len(data) < RECORD:  # headers and small frames share a record
            data = bytearray()
            for view in views:
                data += view[: RECORD - len(data)]
        try:
            return self.sock.send(data)
        except (ssl.SSLWantReadError, ssl.SSLWantWriteError):
            raise BlockingIOError from None

    def recv_into(self, view: memoryview) -> int:
        return self.recvmsg_into([view])[0]

    def recvmsg_into(self, views: Sequence[memoryview]) -> tuple[int]:
        total = 0
        try:
            for view in views:
                while view:
                    if not (count := self.sock.recv_into(view)):
                        return (total,)
                    total, view = total + count, view[count:]
        except OSError as error:
            waiting = isinstance(error, ssl.SSLWantReadError | ssl.SSLWantWriteError)
            if not total:  # or else the next call meets it again
                raise BlockingIOError if waiting else error from None
        return (total,)


async def as_client(sock: socket.socket, context: ssl.SSLContext, server: Address) -> ssl.SSLSocket:
    try:
        secure = context.wrap_socket(
            sock, server_hostname=server.host, do_handshake_on_connect=False
        )
        return await _shake_hands(secure)
    except ssl.SSLCertVerificationError as error:
        raise AuthError(
            f"the certificate of server {server} is not trusted ({error.verify_message}); name its "
            "CA in APS_TLS_CA, and use a name or address that the certificate lists",
            server=server,
        ) from None
    except (ssl.SSLEOFError, ssl.SSLSyscallError, ssl.SSLZeroReturnError):
        raise ConnectionResetError("the connection was closed") from None
    except ssl.SSLError as error:
        raise AuthError(
            f"server {server} doesn't speak TLS as this client does ({error.reason}); "
            "start it with --tls-cert, or drop tls= and APS_TLS_CA",
            server=server,
        ) from None


async def as_server(sock: socket.socket, context: ssl.SSLContext) -> ssl.SSLSocket:
    await ready(sock, writing=False)
    if sock.recv(1, socket.MSG_PEEK) != HANDSHAKE:
        error = AuthError("it speaks only TLS; name its CA in APS_TLS_CA, or pass tls=")
        with contextlib.suppress(OSError):
            sock.recv(RECORD)  # or closing would reset the connection, and lose the answer
            sock.send(frames.PREAMBLE + frames.message(Refusal.of(error)))
        raise ConnectionRefusedError(str(error))
    secure = context.wrap_socket(sock, server_side=True, do_handshake_on_connect=False)
    return await _shake_hands(secure)


async def _shake_hands(sock: ssl.SSLSocket) -> ssl.SSLSocket:
    try:
        while True:
            try:
                sock.do_handshake()
                return sock
            except (ssl.SSLWantReadError, ssl.SSLWantWriteError) as need:
                await ready(sock, writing=isinstance(need, ssl.SSLWantWriteError))
    except BaseException:
        sock.close()
        raise


async def ready(sock: socket.socket, *, writing: bool) -> None:
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    (loop.add_writer if writing else loop.add_reader)(sock.fileno(), ready.set)
    try:
        await ready.wait()
    finally:
        (loop.remove_writer if writing else loop.remove_reader)(sock.fileno())
