"""What keeps a primary from saying anything that its backup doesn't yet know."""

import asyncio
from collections.abc import Callable


class Gate:
    """A frame that is written at one `position` leaves once the backup has `reached` that."""

    def __init__(self) -> None:
        self.position = self.reached = 0
        self.waiting: dict[Callable[[], None], None] = {}  # in order

    def open_to(self, position: int) -> None:
        self.reached = max(self.reached, position)
        waiting, self.waiting = self.waiting, {}
        for release in waiting:
            release()

    async def passed(self) -> None:
        """Until the backup knows all that has happened so far."""
        position = self.position
        while self.reached < position:
            self.waiting[(opened := asyncio.Event()).set] = None
            await opened.wait()
