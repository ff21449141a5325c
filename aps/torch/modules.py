"""Embeddings whose rows live on the servers. A forward pass pulls the ones that it needs.

Each has one parameter, its anchor, which holds nothing. The anchor's gradient is the norm of the
rows' gradients, so `zero_grad`, `clip_grad_norm_` and a GradScaler all see the rows through it.
Whatever factor they apply to it, the rows' gradients are given before they are sent.
"""

from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn import functional

from aps.base import limits
from aps.base.errors import UsageError
from aps.clientside.keys.selection import scatter
from aps.spec.layout import ANCHOR
from aps.spec.rules import Rule


class Source(Protocol):
    """A module's rows, while it is attached. Ids are in main memory, sorted and distinct."""

    def prefetch(self, ids: Tensor) -> None: ...
    def pull(self, ids: Tensor) -> Tensor: ...
    def assign(self, ids: Tensor, values: Tensor) -> None: ...


class BaseEmbedding(nn.Module):
    """What `Embedding` and `EmbeddingBag` share: pulling rows, and keeping their gradients.

    It works only while `Embeddings` has connected it to a source. The gradients that it keeps are
    for distinct ids, and the anchor's gradient is their norm.
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None,
        max_norm: float | None,
        scale_grad_by_freq: bool,
        *,
        optimizer: Rule | None = None,
        std: float = 1.0,
        seed: int | None = None,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.num_embeddings = count = limits.whole("num_embeddings", num_embeddings, 1)
        self.embedding_dim = limits.whole("embedding_dim", embedding_dim, 1)
        if max_norm is not None:
            raise UsageError("max_norm would rewrite rows as they are read; use weight_decay")
        if padding_idx is not None and limits.whole("padding_idx", padding_idx, -count) >= count:
            raise UsageError(f"padding_idx must be under num_embeddings, not {padding_idx}")
        if not isinstance(optimizer, Rule | None):
            raise UsageError(f"optimizer must be a rule, such as aps.Adagrad(), not {optimizer!r}")
        self.padding_idx = None if padding_idx is None else int(padding_idx) % count
        self.scale_grad_by_freq = scale_grad_by_freq
        seed = int(torch.randint(2**62, (), device="cpu")) if seed is None else seed
        self._rule, self._scatter = optimizer, scatter(std, seed, self.padding_idx)
        self._source: Source | None = None
        self._pending: tuple[Tensor, Tensor, Tensor] | None = None  # ids, gradients and their norm
        self.register_parameter(ANCHOR, nn.Parameter(torch.zeros(1, device=device, dtype=dtype)))

    def prefetch(self, input: Tensor, *rest: Any, **named: Any) -> None:
        """Begin to pull the rows for a later call with these arguments. Only `input` matters."""
        self._attached().prefetch(_distinct(input)[0].cpu())

    def assign(self, ids: Any, values: Tensor) -> None:
        """Replace these rows on the servers, as for pretrained vectors."""
        self._attached().assign(torch.as_tensor(ids), values)

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}"

    def __getattr__(self, name: str) -> Any:
        if name == "weight":
            raise AttributeError(
                "this embedding's weight is on the servers; call it to read rows, assign() to "
                "write them, and give std= for their first values"
            )
        return super().__getattr__(name)

    def __getstate__(self) -> dict[str, Any]:
        return dict(vars(self), _source=None, _pending=None)

    @property
    def _anchor(self) -> Tensor:
        return self.get_parameter(ANCHOR)

    def _connect(self, source: Source | None) -> None:
        self._source = source

    def _attached(self) -> Source:
        if not self._source:
            raise UsageError(
                "this embedding's rows are on the servers; use it between aps.torch.attach(model) "
                "and stop(), with readonly=True if you only evaluate"
            )
        return self._source

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _look_up(self, input: Tensor) -> tuple[Tensor, Tensor, int | None]:
        """The input and the padding row as positions in a small table, and that table."""
        ids, positions = _distinct(input)
        ids, anchor = ids.cpu(), self._anchor
        rows = self._attached().pull(ids).to(anchor)
        if anchor.requires_grad and torch.is_grad_enabled():
            rows.requires_grad_().register_post_accumulate_grad_hook(partial(self._collect, ids))
        found = [] if self.padding_idx is None else (ids == self.padding_idx).nonzero().tolist()
        return positions, rows, found[0][0] if found else None

    def _collect(self, ids: Tensor, rows: Tensor) -> None:
        assert rows.grad is not None
        gradients, rows.grad = rows.grad.detach(), None
        if earlier := self._take_gradients():
            ids, positions = torch.cat([earlier[0], ids]).unique(return_inverse=True)
            terms = torch.cat([earlier[1], gradients])
            gradients = terms.new_zeros(len(ids), self.embedding_dim)
            gradients.index_add_(0, positions.to(terms.device), terms)
        self._anchor.grad = torch.linalg.vector_norm(gradients).reshape(1)
        self._pending = ids, gradients, self._anchor.grad.clone()

    def _take_gradients(self) -> tuple[Tensor, Tensor] | None:
        pending, self._pending, now = self._pending, None, self._anchor.grad
        if not pending or now is None:
            return None
        ids, gradients, norm = pending
        if torch.equal(now, norm):
            return ids, gradients
        return (ids, gradients * (now / norm)) if now else None

    def _save_to_state_dict(self, *arguments: Any) -> None:
        """A state_dict holds neither the rows nor the anchor."""

    def _load_from_state_dict(self, state: Any, prefix: str, *rest: Any) -> None:
        if prefix + "weight" in state:
            raise UsageError(
                f"{prefix}weight belongs on the servers; pop it from the state_dict, and give it "
                "to that embedding's assign() after attach()"
            )
        super()._load_from_state_dict({**state, prefix + ANCHOR: self._anchor}, prefix, *rest)


class Embedding(BaseEmbedding):
    """`torch.nn.Embedding`, with `optimizer`, `std` and `seed` for its rows."""

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = True,
        **options: Any,
    ) -> None:
        shape = num_embeddings, embedding_dim
        super().__init__(*shape, padding_idx, max_norm, scale_grad_by_freq, **options)

    def forward(self, input: Tensor) -> Tensor:
        positions, rows, padding = self._look_up(input)
        by_frequency = self.scale_grad_by_freq
        return functional.embedding(positions, rows, padding, scale_grad_by_freq=by_frequency)


class EmbeddingBag(BaseEmbedding):
    """`torch.nn.EmbeddingBag`, with `optimizer`, `std` and `seed` for its rows."""

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        mode: str = "mean",
        sparse: bool = True,
        *,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        **options: Any,
    ) -> None:
        shape = num_embeddings, embedding_dim
        super().__init__(*shape, padding_idx, max_norm, scale_grad_by_freq, **options)
        self.mode, self.include_last_offset = mode, include_last_offset

    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        positions, rows, padding = self._look_up(input)
        return functional.embedding_bag(
            positions,
            rows,
            offsets,
            scale_grad_by_freq=self.scale_grad_by_freq,
            mode=self.mode,
            per_sample_weights=per_sample_weights,
            include_last_offset=self.include_last_offset,
            padding_idx=padding,
        )


def _distinct(input: Tensor) -> tuple[Tensor, Tensor]:
    if not isinstance(input, Tensor) or input.dtype not in (torch.int32, torch.int64):
        found = input.dtype if isinstance(input, Tensor) else type(input).__name__
        raise UsageError(f"an embedding takes a torch tensor of int64 or int32 ids, not {found}")
    ids, positions = input.unique(return_inverse=True)
    return ids.long(), positions
