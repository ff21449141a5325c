"""Requests from the first client of a job, which chooses its checkpoint and binds its servers."""

import contextlib
import time
from functools import partial

from msgspec.structs import replace

from aps.base.errors import CheckpointError, ProtocolError
from aps.control import image
from aps.protocol import messages as m
from aps.protocol.job import evicted
from aps.protocol.reports import Saving
from aps.serverside.backup.ops import Standing
from aps.serverside.checkpoint import parts
from aps.serverside.checkpoint.manifest import Manifest
from aps.serverside.checkpoint.restorer import Restorer
from aps.serverside.settings import Settings
from aps.spec.placement import Placement
from aps.store.store import Store


async def consult(
    store: Store, settings: Settings, body: m.Browse | m.ManifestText | m.Vouch | m.ReadPart
) -> m.Message:
    """Answer a client that is choosing a checkpoint, or a server that is to restore one."""
    folder = settings.folder
    if isinstance(body, m.ReadPart):
        return await parts.read_part(folder, body)
    if isinstance(body, m.Vouch):
        return await Restorer(store, settings, body.manifest, body.index, body.job).vouch()
    if isinstance(body, m.Browse):
        return await folder.run(folder.shelf) if folder else m.Shelf()
    with contextlib.suppress(CheckpointError):
        if folder:
            text, _ = await folder.run(partial(folder.read, body.number))
            return m.ManifestText(body.number, text)
    return body


async def found(
    store: Store, settings: Settings, standing: Standing, bind: m.Bind
) -> tuple[Standing, str | None]:
    """Make the store its part of a new job. Returns its standing there, and what was restored."""
    instances, founding = [server.instance for server in bind.job], bind.founding
    if not founding:  # it was in that job when the client last looked
        raise evicted("it went back to its last checkpoint")
    if instances.count(standing.instance) != 1:
        raise ProtocolError("this server is not in that job")
    if folder := settings.folder:
        await folder.run(partial(folder.claim, founding.label))
    store.clear()
    store.index, store.placement = instances.index(standing.instance), Placement(len(instances))
    restored = await _restore(store, settings, bind, founding.mended) if founding.restored else None
    declarations = [table.declaration for table in store.tables.values()]
    return replace(
        standing,
        job=bind.job,
        founding=founding,
        lead=image.restored(declarations, restored.plans if restored else (), founding.highest),
        saving=Saving(restored.number, restored.time) if restored else Saving(),
        begun=founding.highest,
        founded_with=store.age,
    ), _restoration(founding, restored) if restored else None


async def _restore(
    store: Store, settings: Settings, bind: m.Bind, mended: tuple[str, ...]
) -> Manifest:
    """The groups that are `mended` come from an earlier checkpoint than the rest."""
    place = store.index, bind.job
    newest = Restorer(store, settings, bind.manifest, *place)
    await newest.restore(lambda group: group not in mended)
    plans = [plan for plan in newest.manifest.plans if plan.group not in mended]
    if mended:
        earlier = Restorer(store, settings, bind.earlier_manifest, *place)
        await earlier.restore(lambda group: group in mended)
        plans += [plan for plan in earlier.manifest.plans if plan.group in mended]
    return replace(newest.manifest, plans=tuple(plans))


def _restoration(founding: m.Founding, restored: Manifest) -> str:
    when = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(restored.time))
    version = max((table.version for table in restored.tables), default=0)
    text = f"restored checkpoint {restored.number} of {when}, at version {version:,}"
    return f"{text}; {founding.loss or 'any writes after it are lost'}"
