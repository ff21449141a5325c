"""Which of a checkpoint's tensors an export holds, and under what names."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import ml_dtypes  # noqa: F401 (it gives NumPy the names of the small floats)
import numpy as np

from aps.base.errors import UsageError
from aps.protocol.messages import Declaration
from aps.serverside.checkpoint.manifest import Manifest
from aps.spec.layout import ANCHOR, PARTS
from aps.spec.rules import matches

log = logging.getLogger("aps")

PEFT_WEIGHTS, PEFT_CONFIG = "adapter_model.safetensors", "adapter_config.json"


class Exported(NamedTuple):
    table: int  # its number in the manifest
    place: int  # in that table
    dtype: np.dtype[Any]
    shape: tuple[int, ...]


def choose(
    found: Manifest, group: str | None, patterns: Sequence[str], *, trained: bool
) -> dict[str, Exported]:
    tensors = _gather(found, group)
    if trained:
        tensors = {n: t for n, t in tensors.items() if _is_trained(found.tables[t.table].table)}
        if not tensors:
            raise UsageError(
                f"no tensor of checkpoint {found.number} is trained in the job; choose some with "
                "--tensor in the place of --trained"
            )
    for pattern in patterns:
        if not any(matches(name, pattern) for name in tensors):
            some = ", ".join(map(repr, list(tensors)[:3]))
            raise UsageError(
                f"--tensor {pattern!r} matches no tensor; a pattern must match a whole name, such "
                f"as {some}, and * stands for any part of one"
            )
    if patterns:
        tensors = {n: t for n, t in tensors.items() if any(matches(n, each) for each in patterns)}
    if "__metadata__" in tensors:
        raise UsageError("safetensors can't hold a tensor named '__metadata__'; rename it")
    for name, tensor in tensors.items():
        if tensor.dtype == np.complex128:
            log.warning("safetensors has no complex128, so %r is written as pairs of reals", name)
            tensors[name] = tensor._replace(dtype=np.dtype(np.float64), shape=(*tensor.shape, 2))
    return tensors


def as_peft_adapter(
    found: Manifest, tensors: Mapping[str, Exported], frozen_too: Mapping[str, Exported]
) -> tuple[dict[str, Exported], str | None]:
    """One adapter's tensors, and its config. PEFT's files leave the adapter's name out.

    The adapter is the one that `tensors` belong to, and it needs its frozen tensors too.
    """
    origins = (each.table.origin for each in found.tables)
    configs = {name: text for origin in origins if origin for name, text in origin.lora.items()}
    parts = {part for name in tensors for part in name.split(".")}
    adapters = [name for name in configs or ["default"] if name in parts]
    if len(adapters) > 1:
        raise UsageError(
            f"{PEFT_WEIGHTS} holds one adapter, and these tensors are of {adapters}; choose one, "
            f"as with --tensor '*.{adapters[0]}.*'"
        )
    if not adapters:
        return dict(tensors), None
    if "num_virtual_tokens" in configs.get(adapters[0], ""):
        raise UsageError(
            "PEFT saves a prompt as what its encoder computes, which aps can't do; export to a "
            "file of another name, load that with load_state_dict, and call save_pretrained"
        )
    own, renamed = f".{adapters[0]}.", {}
    for name, tensor in frozen_too.items():
        if own in f"{name}.":
            shorter = f"{name}.".replace(f".modules_to_save{own}", ".").replace(own, ".")
            renamed[shorter[:-1]] = tensor
        elif name in tensors and _is_trained(
            found.tables[tensor.table].table
        ):  # such as the base model's biases
            renamed[name] = tensor
    return renamed, configs.get(adapters[0])


def _is_trained(table: Declaration) -> bool:
    return table.layout.by_row or not (table.loose or table.layout.viewed)


def _gather(found: Manifest, group: str | None) -> dict[str, Exported]:
    groups = sorted({each.table.group for each in found.tables})
    if group not in (None, *groups):
        raise UsageError(
            f"checkpoint {found.number} has no table {group!r}, only {groups}", table=group
        )
    chosen = [(n, t.table) for n, t in enumerate(found.tables) if group in (None, t.table.group)]
    pairs = {name for _, table in chosen if table.origin for name in table.origin.pairs}
    tensors, owners = dict[str, Exported](), dict[str, str]()
    for number, table in chosen:  # of a model's two tables with one tensor, the later counts
        for name, tensor in _tensors(number, table, pairs):
            if owners.setdefault(name, table.group) != table.group:
                raise UsageError(
                    f"several of {groups} have a tensor {name!r}; pick one with --table",
                    tensor=name,
                )
            tensors[name] = tensor
    for _, table in chosen:
        tensors |= {
            alias: tensors[name] for alias, name in table.aliases.items() if name in tensors
        }
    return tensors


def _tensors(number: int, table: Declaration, pairs: set[str]) -> Iterator[tuple[str, Exported]]:
    layout, whole = table.layout, {part: dtype for dtype, part in PARTS.items()}
    for index, (name, shape) in enumerate(zip(layout.names, layout.shapes, strict=True)):
        dtype = layout.dtype
        if layout.viewed:
            dtype, shape = layout.viewed[index], shape[:-1]
        elif name in pairs:
            dtype, shape = whole[dtype], shape[:-1]
        if dtype == "complex32":  # which neither NumPy nor safetensors has
            dtype, shape = PARTS[dtype], (*shape, 2)
        if not name.endswith(ANCHOR):
            yield name, Exported(number, index, np.dtype(dtype), shape)
