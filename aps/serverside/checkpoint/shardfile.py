"""One server's arrays, as safetensors.

`T/0` is the values of the manifest's table T, and `T/1` onward its rules' state. `T/steps` has a
row of start, stop and step count for each range of elements. A table of rows has `T/counts`
instead, with one for each row.
"""

import contextlib
import json
import math
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, cast

import numpy as np
import safetensors
import xxhash
from numpy.typing import NDArray

from aps.base import runtime
from aps.base.errors import CheckpointError
from aps.protocol.messages import ShardFile
from aps.shards import Shard
from aps.spec.layout import Layout

CHUNK = 4 * 2**20
CODES = {"bool": "BOOL", "bfloat16": "BF16", "float8_e4m3fn": "F8_E4M3", "float8_e5m2": "F8_E5M2"}

Contents = Mapping[str, tuple[np.dtype[Any], tuple[int, ...]]]


def header(contents: Contents, metadata: Mapping[str, str] | None = None) -> bytes:
    """The library's own writer wants every array in memory at once."""
    entries: dict[str, Any] = {"__metadata__": metadata} if metadata else {}
    at = 0
    for name, (dtype, shape) in contents.items():
        code = CODES.get(dtype.name, f"{dtype.kind.upper()}{8 * dtype.itemsize}")
        end = at + math.prod(shape) * dtype.itemsize
        entries[name], at = {"dtype": code, "shape": shape, "data_offsets": (at, end)}, end
    text = json.dumps(entries).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


class FileWriter:
    """A file that is whole and synced under its name, or else absent."""

    def __init__(self, path: Path) -> None:
        self._path, self._partial = (
            path,
            path.with_name(f".{runtime.current().random_id():x}.partial"),
        )
        self._hash, self._size = xxhash.xxh3_64(), 0

    @property
    def checksum(self) -> str:
        return self._hash.hexdigest()

    def write(self, chunks: Iterable[bytes]) -> None:
        if not self._size:
            self._path.parent.mkdir(exist_ok=True)
            self._partial.touch()
        with self._partial.open("r+b") as file:  # which fails if its first part has been deleted
            file.seek(self._size)
            for chunk in chunks:
                self._hash.update(chunk)
                runtime.current().write(file, chunk)
                self._size += len(chunk)

    def finish(self) -> tuple[int, str]:
        """Return its size and its checksum."""
        _sync(self._partial)
        self._partial.replace(self._path)
        _sync(self._path.parent)
        _sync(self._path.parent.parent)
        return self._size, self.checksum

    def abandon(self) -> None:
        with contextlib.suppress(OSError):
            self._partial.unlink()


def verify(path: Path, expected: ShardFile) -> None:
    digest = xxhash.xxh3_64()
    with path.open("rb") as file:
        while chunk := file.read(CHUNK):
            digest.update(chunk)
        if file.tell() != expected.size:
            raise CheckpointError(f"{path} has {file.tell():,} of its {expected.size:,} bytes")
    if digest.hexdigest() != expected.checksum:
        raise CheckpointError(f"{path} is damaged: its checksum is wrong")


class FileReader:
    def __init__(self, path: Path) -> None:
        self._path = path
        with self._explained():
            self._file = cast(Any, safetensors.safe_open(path, "numpy"))
        self._names = set(self._file.keys())

    def arrays(self, table: int) -> list[int]:
        return [0, *(number for number in range(1, 65) if f"{table}/{number}" in self._names)]

    def steps(self, table: int, part: Shard) -> list[list[int]]:
        with self._explained():
            rows = self._file.get_tensor(f"{table}/steps").astype(np.int64).reshape(-1, 3)
            if [*rows[:, 0], part.offset + part.size] != [part.offset, *rows[:, 1]]:
                raise ValueError("its step counts don't cover its shard")
        steps: list[list[int]] = rows.tolist()
        return steps

    def counts(self, table: int, start: int, stop: int) -> NDArray[Any]:
        return self._slice(f"{table}/counts", np.dtype(np.uint32), start, stop)

    def read(self, table: int, number: int, layout: Layout, start: int, stop: int) -> NDArray[Any]:
        return self._slice(f"{table}/{number}", layout.master, start, stop)

    def _slice(self, name: str, dtype: np.dtype[Any], start: int, stop: int) -> NDArray[Any]:
        with self._explained():
            values: NDArray[Any] = self._file.get_slice(name)[start:stop]
            if (values.dtype, values.shape) != (dtype, (stop - start,)):
                raise ValueError("an array differs from its manifest")
        return values

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, safetensors.SafetensorError) as error:
            raise CheckpointError(f"can't read {self._path}: {error}") from None


def _sync(path: Path) -> None:
    runtime.current().sync(path)
