"""A control connection: numbered requests that are asked until answered, notices, heartbeats."""

import asyncio
import itertools
from collections.abc import Callable
from typing import TypeVar

from aps.base.access import Access
from aps.base.address import Place
from aps.base.errors import ApsError, ProtocolError, StoppedError
from aps.protocol import frames
from aps.protocol.messages import Filler, Heartbeat, Hello, Message, Refusal, Stopped
from aps.transport.lasting import Lasting
from aps.transport.stream import Stream

M = TypeVar("M", bound=Message)


class Channel(Lasting):
    """A client's requests to one server. A `ControlLink` has one for each server of its job.

    A request is sent again on each new connection until it has its answer, so it must be safe to
    answer twice. Once the channel is closed, every request raises the error that closed it.
    """

    def __init__(
        self,
        place: Place,
        access: Access,
        session: int,
        timeout: float,
        on_failure: Callable[[ApsError], None] = lambda error: None,
        on_notice: Callable[[Message], None] = lambda notice: None,
        heartbeat: Callable[[], Heartbeat] = Heartbeat,
    ) -> None:
        super().__init__(place, access, Hello("control", session), timeout, on_failure)
        self._on_notice, self._heartbeat = on_notice, heartbeat
        self._numbers = itertools.count(1)
        self._asked: dict[int, tuple[bytes, asyncio.Future[Message | ApsError]]] = {}

    async def ask(self, request: Message) -> Message:
        if self.error:
            raise self.error
        number = next(self._numbers)
        frame, answer = frames.message(request, number), asyncio.get_running_loop().create_future()
        self._asked[number] = frame, answer
        try:
            if self.stream:
                self.stream.write(frame)
                self.stream.flush()
            reply: Message | ApsError = await answer
        finally:
            del self._asked[number]
        if isinstance(reply, ApsError):
            raise reply
        return reply

    async def expect(self, request: Message, expected: type[M]) -> M:
        if not isinstance(answer := await self.ask(request), expected):
            raise ProtocolError(
                f"server {self.address} answered {request!r:.80} with {answer!r:.80}",
                server=self.address,
            )
        return answer

    async def greet_again(self) -> None:
        """Until `welcome` is a new one."""
        if self.stream:
            self.stream.fail(ConnectionResetError())
        await self.ask(Filler())

    def close(self, error: ApsError) -> None:
        super().close(error)
        for number in self._asked:
            self._answer(number, error)

    def on_message(self, number: int, body: Message) -> None:
        if number:
            self.trouble = 0.0
            self._answer(number, body.error(self.address) if isinstance(body, Refusal) else body)
        elif isinstance(body, Refusal):
            self.on_refusal(body.error(self.address))
        elif isinstance(body, Stopped):
            self.fail(
                StoppedError(
                    f"server {self.address} was stopped, so the job is over", server=self.address
                )
            )
        else:
            self._on_notice(body)

    def _answer(self, number: int, reply: Message | ApsError) -> None:
        if number in self._asked and not (answer := self._asked[number][1]).done():
            answer.set_result(reply)

    def _resume(self, stream: Stream) -> None:
        if self.welcome.placed:
            self._on_notice(self.welcome.placed)
        for frame, _ in self._asked.values():
            stream.write(frame)
        self._beat(stream)

    def _beat(self, stream: Stream) -> None:
        stream.send(self._heartbeat())
