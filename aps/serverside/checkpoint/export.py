"""A checkpoint's tensors under their own names, as one safetensors file. It streams."""

import logging
import re
import secrets
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from aps.base.errors import CheckpointError, UsageError
from aps.serverside.checkpoint import selection
from aps.serverside.checkpoint.folder import NAME, Folder
from aps.serverside.checkpoint.manifest import Manifest
from aps.serverside.checkpoint.shardfile import CHUNK, FileReader, header

log = logging.getLogger("aps")

MAPPED_BYTES = 64 * 2**20
PART = re.compile(r"manifest\.json|shard-\d+-of-\d+\.safetensors")


def export(
    source: Path,
    target: Path,
    group: str | None,
    patterns: Sequence[str] = (),
    *,
    trained: bool = False,
) -> tuple[int, int]:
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
    tensors, config = selection.choose(found, group, patterns, trained=trained), None
    if (target := target.expanduser()).name == selection.PEFT_WEIGHTS:
        frozen_too = selection.choose(found, group, patterns, trained=False)
        tensors, config = selection.as_peft_adapter(found, tensors, frozen_too)
    _write(target, tensors, ShardFiles(folder, found))
    if config and not (beside := target.with_name(selection.PEFT_CONFIG)).exists():
        beside.write_text(config)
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


class ShardFiles:
    """Reads a checkpoint's values a chunk at a time, whichever servers' files they are in."""

    def __init__(self, folder: Folder, found: Manifest) -> None:
        self._found, self._paths = found, [folder.verify(found, file) for file in found.files]
        self._readers: dict[int, FileReader] = {}
        self._mapped = 0

    def chunks(self, tensor: selection.Exported) -> Iterator[NDArray[Any]]:
        layout = self._found.tables[tensor.table].table.layout
        start, stop = layout.offsets[tensor.place : tensor.place + 2]
        stride = max(CHUNK // layout.master.itemsize // layout.width, 1) * layout.width
        for first in range(start, stop, stride):
            values = np.empty(min(stride, stop - first), layout.element)
            (self._fill_rows if layout.by_row else self._fill)(tensor.table, first, values)
            yield values

    def _fill(self, table: int, start: int, values: NDArray[Any]) -> None:
        for server, part in enumerate(self._found.parts(self._found.tables[table])):
            first, last = max(start, part.offset), min(start + values.size, sum(part))
            if first < last:
                theirs = self._read(server, table, first - part.offset, last - part.offset)
                values[first - start : last - start] = theirs

    def _fill_rows(self, table: int, start: int, values: NDArray[Any]) -> None:
        width = self._found.tables[table].table.layout.width
        rows = values.reshape(-1, width)
        servers, places = self._found.placement.locate(np.arange(len(rows)) + start // width)
        for server in np.unique(servers).tolist():  # each has its own in order, with no gaps
            first, last = places[servers == server][[0, -1]].tolist()
            read = self._read(server, table, first * width, (last + 1) * width)
            rows[servers == server] = read.reshape(-1, width)

    def _read(self, server: int, table: int, start: int, stop: int) -> NDArray[Any]:
        if self._mapped > MAPPED_BYTES:  # a reader keeps in memory whatever it has read
            self._readers, self._mapped = {}, 0
        if server not in self._readers:
            self._readers[server] = FileReader(self._paths[server])
        layout = self._found.tables[table].table.layout
        values = self._readers[server].read(table, 0, layout, start, stop)
        self._mapped += values.nbytes
        return values


def _write(target: Path, tensors: Mapping[str, selection.Exported], files: ShardFiles) -> None:
    # The widest come first, so that every tensor is aligned.
    ordered = dict(sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize))
    contents = {name: (tensor.dtype, tensor.shape) for name, tensor in ordered.items()}
    partial = target.parent / f".{secrets.token_hex(8)}.partial"
    try:
        with partial.open("wb") as file:
            file.write(header(contents, {"format": "pt"}))  # as transformers expects
            for tensor in ordered.values():
                file.writelines(chunk.view(np.uint8).data for chunk in files.chunks(tensor))
        partial.replace(target)
    except OSError as error:
        raise UsageError(f"can't write {target} ({error}); choose another file") from None
    finally:
        if partial.exists():
            partial.unlink()
