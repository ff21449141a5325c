"""A primary's rules: it keeps its record true, and its shard backed up."""

from dataclasses import dataclass

from msgspec.structs import replace

from aps.discovery.records import LENT, Node, Record
from aps.discovery.registry import LEASE_SECONDS
from aps.protocol.messages import Welcome
from aps.serverside.election import actions as do
from aps.serverside.election.view import (
    ASK_SECONDS,
    GLANCE_SECONDS,
    Absence,
    BehindFolder,
    Trained,
    Undeposed,
    View,
)


@dataclass(frozen=True)
class Tenure:
    """A primary's place in etcd."""

    shard: int
    record: Record  # the last that it wrote, or tried to
    backup: Node | None = None  # that its feed last went to
    displaced: bool = False


@dataclass(frozen=True, kw_only=True)
class Serving:
    """A primary at one moment. The last four are of its feed."""

    tenure: Tenure
    bound: bool = False  # a client has made it part of a job
    has_share: bool = True
    deferred_to: frozenset[Node] = frozenset()
    feeding: bool = False
    lost: bool = False
    whole: bool = False
    listed: bool = False

    @property
    def true_record(self) -> Record:
        return replace(self.tenure.record, backup=self.tenure.backup if self.listed else None)


def decide(view: View, me: Serving) -> do.Action:
    tenure = me.tenure
    record, own = view.records.get(tenure.shard), tenure.record
    if tenure.displaced:
        return do.Wait()
    succeeded = me.lost and _latest(view, own).epoch > own.epoch
    if succeeded or not record or (record.primary, record.epoch) != (own.primary, own.epoch):
        return _contest(view, me, record)
    if not me.bound and (betters := view.betters(tenure.shard) - me.deferred_to):
        return do.GiveUp(betters)
    if tenure.shard >= LENT and not (view.me.lent or me.has_share):
        return do.GiveUp(frozenset())  # it was a lent server's backup, and is a spare again
    wanted = view.backups().get(tenure.shard)
    if me.feeding and (me.lost or wanted not in (None, tenure.backup)):
        replaced = me.listed and me.lost and _ask_backup(view, tenure, GLANCE_SECONDS)
        return _stand_down(tenure) if isinstance(replaced, Welcome) else do.DropBackup()
    if me.whole and not me.listed:
        return do.WriteRecord(tenure.backup)
    if record != me.true_record:
        return do.WriteRecord(me.true_record.backup)
    if (shard := view.listed_for()) is not None:  # by an old record, and so nobody could claim it
        return do.Unlist(shard)
    return do.StartFeed(wanted) if wanted and not me.feeding else do.Wait()


def may_save_alone(view: View, me: Serving) -> bool:
    """With etcd down, a dead backup can't be struck. It must not keep the job from being saved."""
    return (
        me.listed
        and me.lost
        and _ask_backup(view, me.tenure, ASK_SECONDS) is Absence.GONE
        and not view.ask(BehindFolder(me.tenure.record.began))
    )


def _contest(view: View, me: Serving, record: Record | None) -> do.Action:
    """The record is missing, or another's. Either this server is deposed, or etcd is wrong."""
    tenure, own = me.tenure, me.tenure.record
    if me.listed and not view.ask(Undeposed()):
        if (latest := _latest(view, own)).epoch > own.epoch:
            return _after_successor(view, tenure, latest)
        if isinstance(answer := _ask_backup(view, tenure, ASK_SECONDS), Welcome):
            return _stand_down(tenure)
        if answer is Absence.SILENT and view.deferred < LEASE_SECONDS:
            return do.Defer()  # if it has taken over, it is about to write its record again
    if record and record.primary != own.primary and (yielding := _against(view, me, record)):
        return yielding
    if view.ask(BehindFolder(own.began)):
        return _give_way(
            view, tenure, "the folder has a later checkpoint than this server's values"
        )
    news = f"etcd had lost track of shard {tenure.shard}; this server still has it"
    return do.WriteRecord(me.true_record.backup, say=news if view.full else "")


def _after_successor(view: View, tenure: Tenure, latest: Record) -> do.Action:
    """It is deposed. Its values are out of date, but are kept until a successor answers."""
    holder = view.holder(latest) if view.full else None
    if holder is Absence.GONE and view.may_revive(latest.instance):
        news = do.REVIVED.format(shard=tenure.shard)
        return do.Take(tenure.shard, latest.succeeded_by(view.me), latest.primary, say=news)
    return do.Wait() if holder is Absence.SILENT else _stand_down(tenure)


def _against(view: View, me: Serving, record: Record) -> do.Action | None:
    """What to do about the record's primary, or None if the record should be this server's."""
    tenure, own = me.tenure, me.tenure.record
    if not me.bound:
        return _stand_down(tenure)
    given = f"etcd gives shard {tenure.shard} to {record.primary.address}"
    rival = view.ask_primary(record.primary, record.instance, ASK_SECONDS)
    if rival is Absence.SILENT and record.primary in view.nodes:
        return do.Wait(say=f"{given}, which this server can't reach; it serves its own workers")
    if not isinstance(rival, Welcome) or not rival.job:
        return None
    if record.instance == own.instance:
        wins = (own.epoch, own.serial) > (record.epoch, record.serial)
    elif own.instance in view.known and own.instance not in view.forgotten:
        wins = False  # it was replaced knowingly, having seemed dead or the lesser
    else:
        wins = (view.ask(Trained()), -own.began) > (rival.trained, -record.began)
    return None if wins else _give_way(view, tenure, given)


def _give_way(view: View, tenure: Tenure, reason: str) -> do.Action:
    """Another has gone on as this shard. Values that no checkpoint has are still kept."""
    if not view.ask(Trained()):
        return _stand_down(tenure)
    return do.Displace(
        say=f"{reason}. This server keeps its own values, but new clients won't find it in etcd; "
        f"read what you need from {view.me.address}, and then stop it"
    )


def _stand_down(tenure: Tenure) -> do.Action:
    news = f"another server has taken over shard {tenure.shard}; this is now a spare"
    return do.StandDown(say=news)


def _latest(view: View, own: Record) -> Record:
    """Of its instance of the shard, whatever etcd says now."""
    return view.known[own.instance][1] if own.instance in view.known else own


def _ask_backup(view: View, tenure: Tenure, seconds: float) -> Welcome | Absence:
    """It answers only if it has taken over."""
    assert tenure.backup
    return view.ask_primary(tenure.backup, tenure.record.instance, seconds)
