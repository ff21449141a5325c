"""The rules of a server with no shard of its own: it succeeds its primary, or claims a shard."""

import itertools
from dataclasses import dataclass

from aps.discovery.records import LENT, Node
from aps.protocol.messages import Welcome
from aps.serverside.election import actions as do
from aps.serverside.election.view import (
    ASK_SECONDS,
    GLANCE_SECONDS,
    Absence,
    BehindFolder,
    Greet,
    Relisted,
    View,
)

DEFER_SECONDS = 2.0  # for a better server to claim a shard


@dataclass(frozen=True, kw_only=True)
class Backing:
    """A backup at one moment."""

    instance: int
    epoch: int
    bound: bool  # its primary is part of a job
    whole: bool
    lost: bool  # its feed has ended


@dataclass(frozen=True, kw_only=True)
class Candidate:
    backing: Backing | None = None  # or else it is a spare
    sought: do.Take | None = None  # by a swap, whose answer may not have come
    may_claim: bool = True


def decide(view: View, me: Candidate) -> do.Action:
    sought, backing = me.sought, me.backing
    if sought and view.records.get(sought.shard) == sought.record:
        return sought
    if backing and backing.lost:
        return _succeed(view, backing)
    if not backing and (shard := view.listed_for()) is not None:
        return do.Unlist(shard)
    return _claim(view) if me.may_claim and not (backing and backing.bound) else do.Wait()


def _succeed(view: View, backing: Backing) -> do.Action:
    """Its primary's feed has ended. It keeps its values until another is seen to have them."""
    me = view.me
    if backing.whole and view.listed_for() is None:
        view.ask(Relisted())  # its listing may be newer than what the watch has brought
    if not backing.whole or backing.instance not in view.known:
        return do.StandDown()
    shard, latest = view.known[backing.instance]
    named = (latest.epoch, latest.backup) == (backing.epoch, me)
    listed = named and view.records.get(shard) == latest
    holder = view.holder(latest, GLANCE_SECONDS if listed else ASK_SECONDS)
    struck = isinstance(holder, Welcome) and holder.backup != me.number
    if struck or not (listed or view.full) or view.ask(BehindFolder(latest.began)):
        return do.StandDown()
    successor, address = latest.succeeded_by(me), latest.primary.address
    if listed:
        news = f"took over shard {shard} from {address}"
        return do.Seek(do.Take(shard, successor, latest.primary, say=news))
    if holder is Absence.SILENT:
        return do.Wait(
            say=f"etcd doesn't list this server as the backup of shard {shard}, and {address} is "
            "silent but may be alive; it keeps its copy meanwhile"
        )
    if holder is not Absence.GONE:
        return do.Wait()  # for the primary to strike it
    if not view.may_revive(backing.instance):
        return do.StandDown()
    return do.Take(shard, successor, latest.primary, say=do.REVIVED.format(shard=shard))


def _claim(view: View) -> do.Action:
    """Take a shard that has no server, once one whose disk suits it has had its chance."""
    me = view.me
    if me.lent:
        used = {*view.records, *(shard for shard, _ in view.known.values())}
        return do.Claim(
            next(s for s in itertools.count(LENT + me.number % 2**30) if s not in used), 1
        )
    deferring, news = False, ""
    for shard in sorted(range(me.shards), key=me.checkpoint_of, reverse=True):
        holders = _holders(view, shard)
        if any(holder in view.nodes for holder in holders):
            continue
        if silent := next((holder for holder in holders if not _is_dead(view, holder)), None):
            news = (
                f"shard {shard} stays with {silent.address}, which is silent but may be "
                "alive; if it is gone, run `aps stop --force` on this job, and start again"
            )
            continue
        unsuited = view.betters(shard) or (me.holds and shard not in me.holds)
        if not unsuited or view.deferred >= DEFER_SECONDS:
            return do.Claim(shard, view.records[shard].epoch + 1 if shard in view.records else 1)
        deferring = True
    return do.Defer(say=news) if deferring else do.Wait(say=news)


def _holders(view: View, shard: int) -> list[Node]:
    """The other servers that may hold it: the record's, and any that etcd has forgotten."""
    holders = list(view.records[shard].holders if shard in view.records else ())
    seen = [last for its, last in view.known.values() if its == shard]
    newest = max(seen, key=lambda record: record.began, default=None)
    if newest and newest.instance in view.forgotten:
        answers = ((node, view.ask(Greet(node))) for node in newest.holders if node != view.me)
        holders += [
            node
            for node, said in answers
            if not isinstance(said, Welcome) or (said.full and said.instance == newest.instance)
        ]
    return [node for node in holders if node != view.me]


def _is_dead(view: View, node: Node) -> bool:
    """A frozen process still accepts connections, and a host that is cut off says nothing.

    Another key with its address proves nothing, since an old etcd has those of earlier processes.
    """
    answer = Absence.GONE if node.address == view.me.address else view.ask(Greet(node))
    return answer.node != node.number if isinstance(answer, Welcome) else answer is Absence.GONE
