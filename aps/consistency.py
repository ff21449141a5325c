"""How far apart a table's workers may run."""

import msgspec


class Async(msgspec.Struct, frozen=True, tag=True):
    """Each push is applied as it arrives, and no worker waits for another."""


Consistency = Async
