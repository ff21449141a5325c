"""Making a list of servers one job. The first client to come does it, from a checkpoint if any."""

import contextlib
from collections.abc import Sequence

from msgspec.structs import replace

from aps.base import runtime
from aps.base.errors import (
    CheckpointError,
    EvictedError,
    MismatchError,
    UnavailableError,
    UsageError,
    fields,
)
from aps.base.loops import everyone
from aps.protocol import messages as m
from aps.protocol.job import in_one_place, mismatch, require_same, restarted
from aps.transport.channel import Channel

Servers = tuple[m.ServerId, ...]  # a job's, in order


async def found(
    channels: Sequence[Channel],
    slots: Sequence[int] | None,
    known: Servers,
    identity: int,
    *,
    discovered: bool,
) -> tuple[Servers, m.Founding]:
    """A client that has been in a job brings its servers and its identity, and joins no other.

    `slots` are the servers' shards in etcd, if the client didn't take them all from its address.
    """
    # A channel gets a new welcome whenever it reconnects, so each job is read here, once.
    jobs = {channel: channel.welcome.job for channel in channels}
    identities = {channel: channel.welcome.identity for channel in channels}
    job = _job_of(channels, slots)
    _require_distinct(job)
    stale = {c: old for c, old in jobs.items() if old and _instances(old) != _instances(job)}
    for old in stale.values():
        if not _restarted_in_place(old, job, discovered):
            require_same(old, job)
    await everyone(_require_replaced_gone(c, old, job, discovered) for c, old in stale.items())
    bind = m.Bind(job, channels[0].welcome.address)
    if bound := next((c for c, old in jobs.items() if old and c not in stale), None):
        founding = await bound.expect(bind, m.Founding)  # another client was first
    else:
        founding = await _propose(channels, bind, regrouped=slots is not None)
    survivors = [] if bound else [(old, identities[channel]) for channel, old in stale.items()]
    for before, was in (known, identity), *survivors:
        if was and (was != founding.identity or (survivors and not founding.restored)):
            changed = (new for new in job if new.instance not in _instances(before))
            raise restarted(next(changed, job[0]).address)
    if survivors:
        loss = "a server had restarted, so the writes after that checkpoint are lost"
        founding = replace(founding, loss="; ".join(filter(None, [founding.loss, loss])))
    await everyone(channel.ask(m.Reset(old)) for channel, old in stale.items())
    if all(jobs.values()) and not stale:
        await everyone(channel.ask(bind) for channel in channels if channel is not bound)
        return job, founding
    return job, await _bind(channels, bind, founding)


async def _bind(channels: Sequence[Channel], bind: m.Bind, founding: m.Founding) -> m.Founding:
    async def request(founding: m.Founding) -> m.Bind:
        numbers = founding.restored, founding.mended_from
        try:
            newest, earlier = [await _recall(channels, n) if n else b"" for n in numbers]
        except CheckpointError:  # another client was first, and later checkpoints have replaced it
            return bind
        return replace(bind, founding=founding, manifest=newest, earlier_manifest=earlier)

    proposal = await request(founding)
    if (settled := await _arbiter(channels).expect(proposal, m.Founding)) != founding:
        proposal = await request(settled)
    await everyone(channel.ask(proposal) for channel in channels)
    return settled


def _arbiter(channels: Sequence[Channel]) -> Channel:
    """Clients that disagree meet at this one server, and the loser has then bound no other."""
    return min(channels, key=lambda channel: channel.welcome.instance)


async def _propose(channels: Sequence[Channel], bind: m.Bind, *, regrouped: bool) -> m.Founding:
    try:
        saves, loss = any(c.welcome.saves for c in channels), channels[0].welcome.loss
        chosen = await _choose(channels, bind.job)
        loss, run = "; ".join(filter(None, [chosen.loss, loss])), runtime.current().random_id()
        return replace(chosen, saves=saves, loss=loss, regrouped=regrouped, run=run)
    except CheckpointError:
        # Another client may have been first, and its job's checkpoints have replaced those listed.
        with contextlib.suppress(EvictedError, MismatchError):
            return await _arbiter(channels).expect(bind, m.Founding)
        raise


async def _choose(channels: Sequence[Channel], job: Servers) -> m.Founding:
    """The newest checkpoint that every server can restore its part of."""
    lead = channels[0].welcome
    shelves = await everyone(channel.expect(m.Browse(), m.Shelf) for channel in channels)
    jobs = {
        s.checkpoints[max(s.checkpoints)]: c
        for c, s in zip(channels, shelves, strict=True)
        if s.checkpoints
    }
    if len(jobs) > 1:
        raise CheckpointError(
            f"the folders of {' and '.join(str(c.address) for c in jobs.values())} hold different "
            "jobs' checkpoints; give these servers the folders of one job"
        )
    highest = max(shelf.highest for shelf in shelves)
    faults = {number: text for shelf in shelves for number, text in shelf.damage.items()}
    groups = {number: found for shelf in shelves for number, found in shelf.groups.items()}
    if newest := await _first_usable(channels, job, sorted(groups, reverse=True), faults):
        founding = m.Founding(next(iter(jobs)), lead.label, newest, highest)
        spoilt = {group: flaw for group, flaw in groups[newest].items() if flaw}
        sound = [n for n in groups if spoilt and all(groups[n].get(g) == "" for g in spoilt)]
        earlier = await _first_usable(
            channels, job, sorted((n for n in sound if n < newest), reverse=True), faults
        )
        notes = list(spoilt.values())
        if earlier and len(spoilt) == len(groups[newest]):
            founding, faults[newest], notes = replace(founding, restored=earlier), notes[0], []
        elif earlier:
            founding = replace(founding, mended=tuple(spoilt), mended_from=earlier)
            notes = [f"{flaw}, so {g!r} is from checkpoint {earlier}" for g, flaw in spoilt.items()]
        later = _listed({n: fault for n, fault in faults.items() if n > founding.restored})
        return replace(founding, loss="; ".join(filter(None, [*notes, later])))
    if faults:
        raise CheckpointError(
            f"these servers can't restore their job: {_listed(faults)}. Every file must be in the "
            "folder of one of them"
        )
    return m.Founding(lead.instance, lead.label, 0, highest)


async def _first_usable(
    channels: Sequence[Channel], job: Servers, numbers: Sequence[int], faults: dict[int, str]
) -> int:
    """Or 0. What is wrong with those before it is added to `faults`."""
    for number in numbers:
        try:
            text = await _recall(channels, number)
            await everyone(c.ask(m.Vouch(text, i, job)) for i, c in enumerate(channels))
        except CheckpointError as error:
            faults[number] = str(error)
        else:
            return number
    return 0


async def _recall(channels: Sequence[Channel], number: int) -> bytes:
    """Any server's manifest will do, since none is written until every file is synced."""
    for channel in channels:
        if text := (await channel.expect(m.ManifestText(number), m.ManifestText)).text:
            return text
    raise CheckpointError(f"no server has the manifest of checkpoint {number}")


def _listed(faults: dict[int, str]) -> str:
    ordered = sorted(faults.items(), reverse=True)
    return "; ".join(f"checkpoint {number} can't be used ({fault})" for number, fault in ordered)


def _restarted_in_place(before: Servers, job: Servers, discovered: bool) -> bool:
    """Does the list differ from its job only by restarts? Any other is the client's mistake."""
    return len(before) == len(job) and all(
        old.instance == new.instance
        or (new.instance not in _instances(before) and (discovered or in_one_place(old, new)))
        for old, new in zip(before, job, strict=True)
    )


async def _require_replaced_gone(
    survivor: Channel, before: Servers, job: Servers, discovered: bool
) -> None:
    """A healthy job must not go back to a checkpoint for an empty server that poses as its own."""
    try:
        await survivor.ask(m.Missing(tuple(set(_instances(before)) - set(_instances(job)))))
    except MismatchError as error:
        if discovered:
            advice = (
                "etcd names an empty one in its place; try again when that server has put etcd "
                "right, or if it is gone, run `aps stop --force` and start again"
            )
        elif [(s.address, s.label) for s in before] == [(s.address, s.label) for s in job]:
            advice = "another has answered in its place; if it has just restarted, try again"
        else:
            raise mismatch(before, job) from None
        raise UnavailableError(f"{error}, but {advice}", **fields(error)) from None


def _job_of(channels: Sequence[Channel], slots: Sequence[int] | None) -> Servers:
    named = zip(channels, slots or range(len(channels)), strict=True)
    return tuple(
        m.ServerId(c.welcome.instance, str(c.address), c.welcome.label, slot=s) for c, s in named
    )


def _instances(job: Servers) -> list[int]:
    return [server.instance for server in job]


def _require_distinct(job: Servers) -> None:
    named: dict[int, m.ServerId] = {}
    for server in job:
        if (twin := named.setdefault(server.instance, server)) is not server:
            raise UsageError(
                f"{twin.address} and {server.address} are one server; list it once",
                server=server.address,
            )
