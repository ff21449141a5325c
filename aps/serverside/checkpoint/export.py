"""A checkpoint's tensors under their own names, as one safetensors file."""

import logging
import re
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from aps.base.errors import CheckpointError, UsageError
from aps.serverside.checkpoint.folder import NAME, Folder
from aps.serverside.checkpoint.manifest import Manifest
from aps.serverside.checkpoint.shardfile import FileReader
from aps.spec.layout import ANCHOR, HALVES, numpy_dtype

log = logging.getLogger("aps")

PART = re.compile(r"manifest\.json|shard-\d+-of-\d+\.safetensors")


def export(source: Path, target: Path, group: str | None) -> tuple[int, int]:
    """`source` is a folder of checkpoints, or one of them. Return its number and its tensors'."""
    if not target.expanduser().parent.is_dir():
        raise UsageError(f"there is no folder {target.parent}; make it, or choose another file")
    if NAME.fullmatch(target.expanduser().resolve().parent.name) and PART.fullmatch(target.name):
        raise UsageError(f"{target} is part of a checkpoint; choose another file")
    folder = Folder(source)
    if match := NAME.fullmatch(folder.path.name):
        found: Manifest | None = (folder := Folder(folder.path.parent)).read(int(match[1]))[1]
    else:
        found = folder.newest(whole=True)
    if not found:
        raise CheckpointError(f"{source} has no checkpoint; name the servers' --checkpoint-dir")
    if flaw := _flaw(found, group):
        log.warning("in checkpoint %d, %s", found.number, flaw)
        found = found if match else _earlier_sound(folder, found, group)
    tensors = _gather(folder, found, group)
    partial = (target := target.expanduser()).parent / f".{secrets.token_hex(8)}.partial"
    try:
        partial.touch()
        mode = partial.stat().st_mode  # the umask's, where safetensors would leave 0600
        safetensors.numpy.save_file(tensors, partial, {"format": "pt"})  # as transformers expects
        partial.chmod(mode)
        partial.replace(target)
    except (OSError, safetensors.SafetensorError) as error:
        raise UsageError(f"can't write {target} ({error}); choose another file") from None
    finally:
        if partial.exists():
            partial.unlink()
    return found.number, len(tensors)


def _flaw(found: Manifest, group: str | None) -> str | None:
    return next((flaw for g, flaw in found.groups.items() if flaw and group in (None, g)), None)


def _earlier_sound(folder: Folder, newest: Manifest, group: str | None) -> Manifest:
    found: Manifest | None = newest
    while found and _flaw(found, group):
        found = folder.newest(whole=True, before=found.number)
    if not found:
        raise CheckpointError(
            f"in checkpoint {newest.number}, {_flaw(newest, group)}, and no earlier one is sound; "
            f"to export it as it is, name {folder.file(newest.number, 0, 1).parent}"
        )
    return found


def _gather(folder: Folder, found: Manifest, group: str | None) -> dict[str, NDArray[Any]]:
    groups = sorted({each.table.group for each in found.tables})
    if group not in (None, *groups):
        raise UsageError(
            f"checkpoint {found.number} has no table {group!r}, only {groups}", table=group
        )
    readers = [FileReader(folder.verify(found, file)) for file in found.files]
    chosen = [(n, t.table) for n, t in enumerate(found.tables) if group in (None, t.table.group)]
    tensors, owners = dict[str, NDArray[Any]](), dict[str, str]()
    for number, table in chosen:  # of a model's two tables with one tensor, the later counts
        for name, values in _tensors(readers, found, number):
            if owners.setdefault(name, table.group) != table.group:
                raise UsageError(
                    f"several of {groups} have a tensor {name!r}; pick one with --table",
                    tensor=name,
                )
            tensors[name] = values
    for _, table in chosen:
        tensors |= {
            alias: tensors[name] for alias, name in table.aliases.items() if name in tensors
        }
    if "__metadata__" in tensors:
        raise UsageError("safetensors can't hold a tensor named '__metadata__'; rename it")
    return tensors


def _tensors(
    readers: list[FileReader], found: Manifest, table: int
) -> Iterator[tuple[str, NDArray[Any]]]:
    layout, parts = found.tables[table].table.layout, found.parts(found.tables[table])
    flat = np.empty(layout.size, layout.element)
    for server, (reader, part) in enumerate(zip(readers, parts, strict=True)):
        theirs = flat[part.offset :][: part.size]
        if layout.by_row:
            theirs = flat.reshape(-1, layout.width)[server :: len(parts)]
        if part.size:
            theirs[...] = reader.read(table, 0, layout, 0, part.size).reshape(theirs.shape)
    for index, (name, shape) in enumerate(zip(layout.names, layout.shapes, strict=True)):
        values = flat[layout.offsets[index] : layout.offsets[index + 1]]
        if layout.viewed:
            dtype = layout.viewed[index]
            values = values.view(numpy_dtype(dtype) if dtype in HALVES else dtype)
            shape = shape[:-1]
        if not name.endswith(ANCHOR):
            yield name, values.reshape(shape)
