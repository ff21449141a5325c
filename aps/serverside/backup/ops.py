"""What a primary sends its backup. Each op and each block takes the next position.

A write is the client's frame, with its session in the place of its sequence. A DATA frame fills a
block of the array that its credit names. The backup's ACK has its position as the sequence, and
the bytes of blocks so far as the value.
"""

import msgspec
from msgspec import Struct

from aps.base.errors import ApsError, ProtocolError
from aps.control import image as control
from aps.protocol import messages as m
from aps.protocol.reports import Saving
from aps.spec.placement import Placement
from aps.store import cutover
from aps.store.image import TableImage
from aps.store.staging import Piece

SUM = 2**16 - 1  # in the place of an array's number, for the accumulator
SILENT_SECONDS = 2.0  # before either end takes the other for frozen or cut off


class Standing(Struct, tag=True):
    """All that a shard knows of its job, apart from its store."""

    instance: int
    epoch: int = 0
    job: tuple[m.ServerId, ...] = ()
    founding: m.Founding = m.Founding()
    applied: int = 0
    kept: list[tuple[int, m.Event]] = []  # that some shard has yet to apply
    lead: control.LeadImage | None = None
    # By instance, the shards that no lead has heard from since a takeover, and the last event then
    unchecked: dict[int, int] = {}
    out_of_step: bool = False  # the job can't go on with this copy, so no backup may take over
    refusals: dict[int, m.Refusal] = {}  # by event, for the client that caused it
    saving: Saving = msgspec.field(default_factory=Saving)
    begun: int = 0  # the latest checkpoint, whether or not it was saved
    founded_with: int = 0  # `Store.age`, once it had restored
    saved: bool = False  # its last primary's checkpoint holds all of it
    kind: m.Kind = "founder"
    slot: int = 0  # its shard's number in etcd

    def afresh(self) -> "Standing":
        """The same shard, in no job."""
        return Standing(self.instance, self.epoch, kind=self.kind, slot=self.slot)


class Begin(Struct, frozen=True, tag=True):
    """Forget all else. Each table's image follows, and then its blocks among other ops."""

    standing: Standing
    index: int
    placement: Placement
    sessions: dict[int, bool]
    rosters: dict[str, m.Roster]
    defaults: dict[str, m.Patterns]
    max_memory: int  # the primary's, by which both refuse the same changes


class Reply(Struct, frozen=True, tag=True):
    """To an exchange, which the backup may have worked out from a block that it lacked."""

    table: int
    session: int
    block: int
    payload: bytes


class Counts(Struct, frozen=True, tag=True):
    """The step counts of a block's rows, whose values come next."""

    table: int
    block: int
    payload: bytes


class Whole(Struct, frozen=True, tag=True):
    """The backup has caught up."""


class Decided(Struct, frozen=True, tag=True):
    """Events, and the lead as they leave it."""

    events: list[m.Event]
    lead: control.LeadImage | None
    delivered: int  # the last event that every shard has


class InStep(Struct, frozen=True, tag=True):
    """That shard has applied no event that the lead lacks."""

    instance: int


class OutOfStep(Struct, frozen=True, tag=True):
    """This shard and another have had different events."""


class Agree(Struct, frozen=True, tag=True):
    session: int
    terms: m.Terms


class Skip(Struct, frozen=True, tag=True):
    session: int
    rounds: dict[int, int]


class Stage(Struct, frozen=True, tag=True):
    move: m.Move


class Outlines(Struct, frozen=True, tag=True):
    outlines: list[cutover.Outline]


class Ready(Struct, frozen=True, tag=True):
    """The staging store has every piece."""

    last: cutover.Cutover


class Unstage(Struct, frozen=True, tag=True):
    move: int


class Check(Struct, frozen=True, tag=True):
    """It changes nothing. Its acknowledgement shows that the backup hasn't taken over."""


class Handover(Struct, frozen=True, tag=True):
    """The primary is about to exit. A backup that acknowledges this answers for the shard."""

    saved: bool


Staged = Outlines | Piece | Ready
Change = Decided | InStep | OutOfStep | Agree | Skip | Stage | Staged | Unstage  # for a `Replica`
CatchUp = Begin | TableImage | Reply | Counts | Whole
Op = Change | CatchUp | Check | Handover
_decoder = msgspec.msgpack.Decoder(Op)


def decode(body: m.Message) -> Op:
    try:
        if not isinstance(body, m.Copy):
            raise ValueError(body.text if isinstance(body, m.Refusal) else type(body).__name__)
        op: Op = _decoder.decode(body.op)
    except (ValueError, RecursionError, ApsError) as error:
        raise ProtocolError(f"the primary sent no op: {error}") from None
    return op
