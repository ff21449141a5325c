"""Control messages: typed MessagePack, checked as it is decoded.

A request may be sent again after a reconnect, so answering one twice must do no harm.
"""

import functools
import operator
from typing import Annotated, Literal

import msgspec

from aps.base import errors, limits
from aps.base.stats import Effort
from aps.protocol import reports
from aps.spec.consistency import Async, Consistency
from aps.spec.layout import Layout
from aps.spec.placement import Placement
from aps.spec.plan import Plan
from aps.spec.rules import Hyper, RuleSpec

Name = Annotated[str, msgspec.Meta(max_length=limits.NAME_LENGTH)]
Count = Annotated[int, msgspec.Meta(ge=0)]
Fraction = Annotated[float, msgspec.Meta(ge=0, le=1)]
# Of a table in a checkpoint. "torn" is by a send_param that was cut short.
Flaw = Literal["overflowed", "state overflowed", "torn", "torn, and trained since"]
Patterns = dict[Name, RuleSpec]
# A founder was listed when the job began. The others came later, and a lent one may vanish.
Kind = Literal["founder", "added", "lent"]
OUTSIDE = -1  # in the place of a generation, for a server that waits for a share or has lost it


class Message(msgspec.Struct, frozen=True, tag=True, omit_defaults=True):
    pass


class ServerId(msgspec.Struct, frozen=True):
    """One of a job's servers. One that restarts is a new instance, and a backup is not."""

    instance: int
    address: Name  # as the first client spelled it
    label: Name = ""  # its own name for itself, which a restart keeps
    kind: Kind = "founder"
    slot: int = 0  # its shard's number in etcd


Servers = Annotated[tuple[ServerId, ...], msgspec.Meta(max_length=limits.SERVERS)]


class Scatter(msgspec.Struct, frozen=True):
    """How servers draw the first values of a table's rows."""

    std: Annotated[float, msgspec.Meta(ge=0, le=1e30)] = 0.0
    seed: Count = 0
    padding: Count | None = None  # a row that starts as zeros


class Origin(msgspec.Struct, frozen=True, omit_defaults=True):
    """What the adapter that made a model's first table knew, for later workers and for exports."""

    first_step: Count = 0  # of the loop that it took over
    without_rank_0: bool = False  # it had waited for that worker in vain
    pairs: tuple[Name, ...] = ()  # complex tensors, which tables hold as pairs of reals
    lora: Annotated[dict[Name, str], msgspec.Meta(max_length=64)] = {}  # PEFT's configs, as JSON


class Declaration(msgspec.Struct, frozen=True):
    """A table, as a client expects to find it or would make it."""

    name: Name
    layout: Layout
    rules: Patterns | None = None
    consistency: Consistency | None = None
    group: str = ""  # whose workers write it; the lead holds it to the maker's
    whole: bool = False  # lives on one server
    first_round: Count = 0  # a table that is made mid-run counts on from its group's others
    loose: bool = False  # asynchronous, whatever its group's consistency
    aliases: dict[Name, Name] = {}  # further names of tied tensors, for an export
    scatter: Scatter = Scatter()  # if it is by row
    origin: Origin | None = None

    @property
    def mode(self) -> Consistency:
        return self.consistency or Async()

    def within(self, group: str, consistency: Consistency | None) -> "Declaration":
        mode = Async() if self.loose or self.layout.by_row else consistency
        return msgspec.structs.replace(self, group=group, consistency=mode)


# The first exchange on any connection


class Hello(Message, frozen=True):
    role: Literal["control", "data", "replica", "feed"]
    session: int = 0
    nonce: bytes = b""
    generation: int = 0  # of the placement that a data connection is for


class Challenge(Message, frozen=True):
    nonce: bytes


class Proof(Message, frozen=True):
    digest: bytes


class Welcome(Message, frozen=True):
    instance: int
    device: str
    evict_after: float
    address: str | None  # where other servers can find this one, if it knows
    job: tuple[ServerId, ...]  # empty until the first client binds it
    identity: int = 0  # the job's, which outlives its servers in its checkpoints
    label: str = ""  # names the job if this is its lead, and is the same after a restart
    saves: bool = False  # it has a folder for checkpoints
    epoch: int = 0
    standby: bool = False  # a backup or a spare, which only a feed may use
    proof: bytes = b""
    full: bool = False  # it holds tables
    backup: int = 0  # the id in etcd of the server that may take over from it
    trained: bool = False  # it holds more than it restored. Only other servers are told.
    node: int = 0  # its own id in etcd
    generation: int = 0
    moving: bool = False  # its writes are held until the lead says how a move has ended
    placed: "Placed | None" = None  # from the lead of a job that has moved, for a control link
    founders: Servers = ()  # from a lead with no job: those that it should begin one with
    regrouped: bool = False  # its job began without some of the servers that clients may list
    loss: str = ""  # and why, if it has left a job to go back to a checkpoint


# Answers to any request


class Done(Message, frozen=True):
    event: int = 0  # what the lead decided, if anything


class Refusal(Message, frozen=True):
    """An error, on its way to whoever asked."""

    kind: str
    text: str
    server: str | None = None  # if it is about another than the sender
    table: str | None = None
    tensor: str | None = None

    @classmethod
    def of(cls, error: Exception) -> "Refusal":
        text = str(error) if isinstance(error, errors.ApsError) else repr(error)
        return cls(type(error).__name__, text, **errors.fields(error))

    def kind_of_error(self) -> type[errors.ApsError]:
        kind = vars(errors).get(self.kind)
        known = isinstance(kind, type) and issubclass(kind, errors.ApsError)
        return kind if kind and known else errors.ApsError

    def error(self, server: object) -> errors.ApsError:
        """As it is raised at the other end. `server` is the sender."""
        kind = self.kind_of_error()
        text = f"server {server}: {self.text}"
        return kind(text, server=self.server or server, table=self.table, tensor=self.tensor)


# Requests to any server


class Browse(Message, frozen=True):
    pass


class Shelf(Message, frozen=True):
    """What a server's folder holds."""

    checkpoints: dict[int, int] = {}  # the job's identity, by number
    highest: int = 0  # number, complete or not
    damage: dict[int, str] = {}
    groups: dict[int, dict[str, str]] = {}  # by checkpoint: each group, and any flaw in its values


class ManifestText(Message, frozen=True):
    """Asked without its text, and answered with it."""

    number: int
    text: bytes = b""


class Vouch(Message, frozen=True):
    """Check that you could restore your part of this checkpoint. Nothing changes yet."""

    manifest: bytes
    index: Count
    job: Annotated[Servers, msgspec.Meta(min_length=1)]


class Missing(Message, frozen=True):
    """Refuse, if you can still hear any of these servers of your job."""

    instances: tuple[int, ...]


class Reset(Message, frozen=True):
    """Leave this job, if you are still in it, since it must go back to a checkpoint."""

    job: tuple[ServerId, ...]


class Founding(Message, frozen=True):
    """How a job began. It answers `Bind`."""

    identity: int = 0
    label: str = ""
    restored: int = 0  # the checkpoint
    highest: int = 0  # that any folder has begun
    loss: str = ""  # if more was lost than an orderly exit would explain
    mended: tuple[str, ...] = ()  # groups that are unsound in that checkpoint
    mended_from: int = 0  # the earlier one that they are restored from
    saves: bool = False  # some server has a folder
    regrouped: bool = False  # with other servers than its first client listed
    run: int = 0  # tells this beginning from any other of the same job


class Placed(Message, frozen=True):
    """Where the job is now. The lead tells every client after a move."""

    job: Servers
    placement: Placement
    founding: Founding


class Bind(Message, frozen=True):
    """Take your place in this job. With no `founding`, only confirm that you have it."""

    job: Annotated[tuple[ServerId, ...], msgspec.Meta(min_length=1, max_length=limits.SERVERS)]
    lead: Name | None  # the lead's own idea of its address
    founding: Founding | None = None
    manifest: bytes = b""
    earlier_manifest: bytes = b""  # for the groups that are mended


class Prepare(Message, frozen=True):
    """Check that you could hold this table, and compile its kernels. Nothing changes yet."""

    table: Declaration


class Fill(Message, frozen=True):
    """Answer once every row of this table has its first values."""

    table: int


class Reach(Message, frozen=True):
    """Answer once you have applied this event."""

    event: int


class Stop(Message, frozen=True):
    force: bool = False  # without a checkpoint


class Copy(Message, frozen=True):
    """From a primary to its backup: one of `replication.ops`."""

    op: bytes


class Survey(Message, frozen=True):
    """Anyone may ask this, with no session. It changes nothing in the job."""

    sample: bool = False  # measure the next gradients
    dashboard: Name | None = None  # the asker's URL
    after: int = 0  # the last entry of the journal that it has


class Report(Message, frozen=True):
    instance: int
    job: tuple[ServerId, ...]
    shard: reports.ShardReport
    lead: reports.JobReport | None
    identity: int
    epoch: int
    saving: reports.Saving | None
    backup: float | None  # how much of the shard one has, from 0 to 1
    regrouped: bool = False  # its job has other servers than it was listed with


class Configure(Message, frozen=True):
    """With `trial`, any server checks and compiles it. Without, the lead makes it an event."""

    table: int
    pattern: Name
    hyper: dict[Name, Hyper]
    trial: bool = False


class Default(Message, frozen=True):
    """The rules for a group's tables that have none of their own. It goes as `Configure` does."""

    group: Name
    rules: Patterns
    weak: bool  # replaces no earlier default
    trial: bool = False


class Equip(Message, frozen=True):
    """Make a table ready for a kind of write. It goes as `Configure` does."""

    table: int
    use: Literal["average", "exchange", "push"]
    rules: tuple[RuleSpec, ...] = ()  # like those that pushes will bring
    trial: bool = False


class ClearState(Message, frozen=True):
    """Zero the state and the step counts of a table's rules. It goes as `Configure` does."""

    table: int
    trial: bool = False


class CountSteps(Message, frozen=True):
    """Answered with `Steps`."""

    table: int
    rank: Count


class Steps(Message, frozen=True):
    """How far a table has been trained, on one shard."""

    version: int
    rounds: int  # under Sync
    of_rank: int | None  # if any of its writes has said
    origin: Origin | None


class Places(Message, frozen=True):
    """Skip these rounds, by table. The answer says how many the asker has then passed."""

    rounds: dict[int, Count] = {}
    generation: int = 0  # a server of any other doesn't answer, and the client asks again


class Furthest(Message, frozen=True):
    """The answer has the most rounds that the asker has passed in any table."""

    rounds: Count = 0


class Watch(Message, frozen=True):
    """Answer once the asker's own rounds have closed, and the table is past this version."""

    table: int
    version: int = -1


# Requests to the lead


class Join(Message, frozen=True):
    name: Name
    group: Name  # workers are counted, ranked and met within their group
    readonly: bool
    workers: Count
    rank: Count | None
    replaces: int = 0  # this client's last session
    consistency: Consistency | None = None
    machine: Name = ""  # the same for all that share a link


class Joined(Message, frozen=True):
    event: int
    rank: int | None
    workers: int
    barriers: int  # how many the group has passed
    consistency: Consistency | None = None
    paced: bool = False  # its workers go in rounds
    gathered: bool = False  # all that were expected have joined


class Attach(Message, frozen=True):
    """Answered when the table is ready, or when it falls to the asker to initialise it."""

    table: Declaration


class Find(Message, frozen=True):
    """Answered with `Attached` when the table is ready, or with `Done` if there is none."""

    name: Name
    patient: bool = False  # if there is none, wait for it


class Attached(Message, frozen=True):
    event: int
    table: int
    layout: Layout
    initialise: bool
    consistency: Consistency | None
    home: int | None
    rules: Patterns | None = None


class Initialised(Message, frozen=True):
    table: int
    failed: bool = False


class TakeSnapshot(Message, frozen=True):
    table: int


class Taken(Message, frozen=True):
    cut: int
    version: int
    total: int  # of the shards' versions, which tells it from every other state


class Release(Message, frozen=True):
    """The asker has finished with snapshots."""

    cut: int


class Released(Message, frozen=True):
    kept: bool  # that cut lasted until now


class Consult(Message, frozen=True):
    """To the controller. "done" reports the last order done, and "next" asks for another too."""

    plan: Plan
    wish: Literal["look", "done", "next"]
    number: int  # of the order that is wanted
    keep: Count | None = None  # of its latest orders to train are not done, if it reads ahead


class Told(Message, frozen=True):
    progress: reports.Progress
    order: Literal["train", "validate", "adjust"] | None = None
    epoch: int = 0
    batches: tuple[int, int] = (0, 0)
    event: int = 0  # that put the asker back into rounds, if it had left them


class Barrier(Message, frozen=True):
    """The answer names an event if the group is paced."""

    number: int


class Save(Message, frozen=True):
    """It needs no session, and is answered with `Saved`."""


class Leave(Message, frozen=True):
    refused: bool = False  # it didn't fit the job, so it was not one of the expected workers
    failure: Name | None = None
    last: "Heartbeat | None" = None


# Notices, which are not answered by number


class Heartbeat(Message, frozen=True):
    metrics: Annotated[dict[Name, float], msgspec.Meta(max_length=limits.METRICS)] = {}
    effort: Effort = Effort()
    latencies: dict[Count, Annotated[int, msgspec.Meta(ge=0, le=2**32)]] = {}  # since the last
    client: bool = False  # and not a command or a server, whether or not it has joined yet


class Status(Message, frozen=True):
    """A server's answer to a heartbeat. The lead's says how the session stands."""

    member: bool = True
    workers: int = 0
    gathered: bool = False
    waiting: str | None = None


class Terms(Message, frozen=True):
    """Goes ahead of a write that has more to say than a header holds."""

    table: int = 0
    sequence: int = 0
    absent: Annotated[frozenset[int], msgspec.Meta(max_length=limits.TENSORS)] = frozenset()
    weight: float | None = None  # of an average
    alphas: tuple[Fraction, Fraction] | None = None  # of an exchange: the worker's, the server's
    rules: tuple[RuleSpec, ...] = ()  # the table's kind, with this push's own hyperparameters
    groups: tuple[Count, ...] = ()  # which of those each tensor takes
    rank: Count = 0  # the lowest in a round has its way
    missed: Count = 0  # rounds, by which its schedule is behind. It then yields to any rank.
    steps: Count = 0  # that the writer's loop has taken, with this write's
    yields: bool = False  # its schedule may have started over, so it yields to any rank too


class Refused(Message, frozen=True):
    """Goes ahead of the ACK of a write that had a block skipped. Sequence 0 refuses an OPEN."""

    table: int
    sequence: int
    refusal: Refusal


class HoldUp(msgspec.Struct, frozen=True):
    """A round that keeps some sessions waiting for others."""

    table: str
    round: int
    waiting: list[int]
    laggards: list[int]


class StepCounts(msgspec.Struct, omit_defaults=True):
    """What a loop needs to resume. Checkpoints keep it."""

    by_rank: dict[Count, Count] = {}  # as of each one's last whole write
    other_writes: Count = 0  # versions that were not rounds


class ShardState(msgspec.Struct, frozen=True):
    version: int
    rounds: float  # closed
    assigned: dict[int, int]  # by session, its last whole assignment; the latest is at the end
    torn: bool  # by an assignment that was cut short
    pushed: bool = False  # a gradient has come since any assignment
    steps: StepCounts | None = None


class CutReport(msgspec.Struct, frozen=True):
    cut: int
    progress: int
    begun: dict[int, dict[int, int]]  # by table and session, its last write
    marked: bool
    states: dict[int, ShardState]  # by table, at the mark, unless the shard is empty
    awaited: list[int] = []  # the sessions whose writes keep it from its mark


class ShardFile(msgspec.Struct, frozen=True):
    index: int
    size: int
    checksum: str


class SaveReport(msgspec.Struct):
    number: int
    progress: int = 0
    file: ShardFile | None = None  # once it is synced
    committed: bool = False
    error: str | None = None
    flaws: dict[int, Flaw] = {}  # by table


class Wish(msgspec.Struct, frozen=True):
    """A server that is about to exit asks for a checkpoint that no write follows."""

    id: int


class Link(msgspec.Struct, frozen=True):
    """A machine's link to the others, in bytes per second each way."""

    rate: float = 0.0  # that it can carry, or 0 until that has been measured
    usage: float = 0.0  # that it has lately carried
    doubtful: bool = False  # it has been busy, and yet never came near that rate


class Vitals(msgspec.Struct, frozen=True, kw_only=True):
    """What the lead goes by, when it gives a server its share."""

    server: ServerId
    machine: Name
    memory: Count  # the most that its shards may take
    link: Link = Link()
    backed_up: bool = False
    leaving: int = 0  # a number for its wish to be drained
    ranks: tuple[Count, ...] = ()  # of the workers that it came with


class Claim(msgspec.Struct, frozen=True, omit_defaults=True):
    """What a server takes its part in the job to be."""

    generation: int = 0
    move: int = 0  # that it is preparing for
    frozen: bool = False


class Verdict(Message, frozen=True):
    """The lead's answer to a `Following`, where it has something to say about that claim."""

    claim: Claim
    member: bool  # or else the job has no use for anything that the server holds
    move_over: bool = False
    why: str = ""  # it has no share
    refusal: tuple[int, Refusal] | None = None  # with the wish to be drained that it answers


class Following(Message, frozen=True):
    """A server's heartbeat to the lead, whether or not it has a share."""

    instance: int
    event: Count  # the last that it applied
    suspects: list[int] = []  # sessions that it hasn't heard from
    hold_ups: list[HoldUp] = []
    snapshot_cut: CutReport | None = None
    checkpoint_cut: CutReport | None = None
    save: SaveReport | None = None
    wish: Wish | None = None
    epoch: int = 0
    vitals: Vitals | None = None
    claim: Claim = Claim()


# The lead's decisions, which every shard applies in the same order


class Admitted(Message, frozen=True):
    session: int
    readonly: bool


class Ended(Message, frozen=True):
    session: int
    reason: str


class Declared(Message, frozen=True):
    id: int
    table: Declaration
    initialiser: int
    home: int | None = None  # the bucket that has all of it


class Ready(Message, frozen=True):
    table: int


class Dropped(Message, frozen=True):
    table: int


class Ruled(Message, frozen=True):
    table: int
    rules: Patterns


class Roster(Message, frozen=True):
    """Whom a group's rounds wait for."""

    group: str
    working: tuple[int, ...]
    short: bool  # and for workers that have yet to join


class PlanState(msgspec.Struct, frozen=True):
    """How far a controller has got. Batches count on across epochs."""

    group: str
    plan: Plan
    given: Count
    returned: list[tuple[Count, Count]]  # ranges of those that are still to do
    validations: list[Count]


class Hold(Message, frozen=True):
    cut: int
    tables: tuple[int, ...]
    checkpoint: int = 0  # its number, if the cut is for one
    final: bool = False
    plans: tuple[PlanState, ...] = ()
    moving: bool = False  # it takes a checkpoint's place, and no write passes it

    @property
    def for_readers(self) -> bool:
        return not (self.checkpoint or self.moving)


class MarkCut(Message, frozen=True):
    owed: dict[int, dict[int, int]]  # by table and session, the last write before the cut
    checkpoint: bool = False  # or else it is the readers' cut


class WriteFile(Message, frozen=True):
    """Write your file of this checkpoint."""

    checkpoint: int


class Commit(Message, frozen=True):
    """Every file is synced, so write the manifest."""

    checkpoint: int
    versions: dict[int, int]  # by table
    files: tuple[ShardFile, ...]
    flaws: dict[int, tuple[Flaw, ...]] = {}  # by table
    steps: dict[int, StepCounts] = {}  # by table


class Saved(Message, frozen=True):
    checkpoint: int  # or 0, if there was nothing to save
    error: str | None = None
    final: bool = False
    wishes: tuple[int, ...] = ()  # that this answers


class Uncut(Message, frozen=True):
    checkpoint: bool = False


class Stopped(Message, frozen=True):
    pass


class Frozen(Message, frozen=True):
    """Let nothing change. The next event is `Moved` or `Thawed`."""

    move: int


class Thawed(Message, frozen=True):
    """The move has been given up."""


class Moved(Message, frozen=True):
    """Every server has its new shards ready, so this is the job from now on."""

    job: Servers
    placement: Placement


# From one server to another, about a move. `serverside/moves/` has the steps.


class Move(msgspec.Struct, frozen=True):
    id: int
    old_job: Servers
    old: Placement
    new_job: Servers
    new: Placement


class Stage(Message, frozen=True):
    """Check that you could take your part in this move, and make room for it."""

    move: Move
    tables: bytes  # a list of `store.cutover.Outline`


class CopyRows(Message, frozen=True):
    """Fetch those of your new rows that have changed. It is answered with `Copied`."""

    move: int


class Copied(Message, frozen=True):
    bytes: int  # that have come from other servers, in this move so far


class Progress(Message, frozen=True):
    """Asked without `tables`, and answered once frozen, with where each write and round is."""

    move: int
    tables: bytes = b""


class Finish(Message, frozen=True):
    """Fetch all that you still lack. It is answered with `Copied`."""

    move: int
    cutover: bytes  # a `store.cutover.Cutover`


class Fetch(Message, frozen=True):
    """Elements of a table, or those of a range of the source's rows that go to `server`."""

    move: int
    table: int
    start: Count
    stop: Count
    server: Count = 0
    since: Count = 0  # an earlier answer's clock: only rows that have changed since are wanted


class Fetched(Message, frozen=True):
    piece: bytes  # a `store.staging.Piece`
    reached: Count  # the rest of the range must be asked for again
    clock: Count = 0  # if the piece is of rows


class Measure(Message, frozen=True):
    """Fill your link both ways for a moment, with these servers. It is answered with `Measured`."""

    peers: Servers


class Measured(Message, frozen=True):
    link: Link


class Newcomer(Message, frozen=True):
    """From the lead to every client: try to dial this server, and answer with `Dialled`."""

    server: ServerId


class Dialled(Message, frozen=True):
    instance: int
    client: Name
    machine: Name
    reached: bool


class Filler(Message, frozen=True):
    """It is only for filling a link. The answer is another, with `wanted` bytes."""

    load: bytes = b""
    wanted: Annotated[int, msgspec.Meta(ge=0, le=limits.BLOCK_BYTES)] = 0


class WritePart(Message, frozen=True):
    """A lent server's file of a checkpoint, for the lead's folder. The last part has no bytes."""

    checkpoint: int
    index: Count
    offset: Count
    data: bytes


class ReadPart(Message, frozen=True):
    """Asked without bytes, by a server that must restore from a file that its own folder lacks."""

    checkpoint: int
    index: Count
    files: Count
    offset: Count
    data: bytes = b""


# From launchers and commands


class Introduce(Message, frozen=True):
    """To a lead with no job: a client that lists only the lead means all of these."""

    founders: Servers


class Reserve(Message, frozen=True):
    """Keep ranks for my workers, for as long as I repeat this. It is answered with `Reserved`."""

    count: Annotated[int, msgspec.Meta(ge=0, le=limits.SESSIONS)]
    ranks: tuple[Count, ...] = ()  # that it has been given before
    done: bool = False
    dismissed: bool = False  # its workers were ended on purpose


class Reserved(Message, frozen=True):
    ranks: tuple[int, ...]
    others: int  # launchers that have yet to finish


class Drain(Message, frozen=True):
    """Give up your share, and exit."""


Change = Configure | Default | Equip | ClearState  # tried on every server, and then decided
Event = (
    Admitted | Ended | Roster | Declared | Ready | Dropped | Ruled | Change
    | Hold | MarkCut | Uncut | WriteFile | Commit | Saved | Stopped | Frozen | Thawed | Moved
)  # fmt: skip

encode = msgspec.msgpack.Encoder().encode
_decoder = msgspec.msgpack.Decoder(functools.reduce(operator.or_, Message.__subclasses__()))


def decode(payload: bytes | memoryview) -> Message:
    try:
        body: Message = _decoder.decode(payload)
    except (ValueError, RecursionError, errors.ApsError) as error:
        raise errors.ProtocolError(f"a message is malformed: {error}") from None
    return body
