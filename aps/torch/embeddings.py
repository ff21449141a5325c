"""An attached model's embeddings: each is a key of rows, named as torch names its weight."""

from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from aps.base.errors import UsageError
from aps.clientside.binding import Call, Queue
from aps.clientside.keys.tables import KeyTables
from aps.coq import Operation
from aps.spec.rules import Rule
from aps.torch import groups
from aps.torch.hooks import closure_of, with_closure_wrapped
from aps.torch.inventory import dtype_of, path, unwrapped
from aps.torch.modules import BaseEmbedding

PREFETCHES = 8  # kept per module, each for at most as many steps


class Prefetch(NamedTuple):
    ids: Tensor
    step: int
    rows: Tensor
    queued: list[Operation]  # the pull, once the loop has made it


class Embeddings:
    """Connects a model's embeddings to the job, and pushes their gradients at each step.

    `AttachedClient` calls `attach` and `detach`, and torch calls the hooks in between. The
    optimizer sees only the anchors, which stay at 0.
    """

    def __init__(
        self, model: nn.Module, keys: KeyTables, optimizers: Sequence[Optimizer], *, readonly: bool
    ) -> None:
        found = unwrapped(model).named_modules()
        self._modules = {
            path(n, "weight"): each for n, each in found if isinstance(each, BaseEmbedding)
        }
        self._keys, self._optimizers, self._readonly = keys, optimizers, readonly
        self._attached: list[AttachedEmbedding] = []
        self._hooks: list[RemovableHandle] = []
        self._taken: dict[AttachedEmbedding, tuple[Tensor, Tensor, Tensor]] = {}  # and the anchor's
        for name, module in self._modules.items():
            if module._source:
                raise UsageError(
                    f"embedding {name!r} is attached already; stop() that client", tensor=name
                )
            self._rule(name)

    @property
    def names(self) -> list[str]:
        return list(self._modules)

    def attach(self, call: Call, queue: Queue) -> None:
        """`call` may make its work again after an outage."""
        for name, module in self._modules.items():
            embedding = AttachedEmbedding(name, module, self._keys, call, queue)
            self._attached.append(embedding)
            if self._readonly:
                embedding.require_rows()
            else:
                embedding.declare(self._rule(name))
            module._connect(embedding)
        for optimizer in self._optimizers if self._attached else ():
            self._hooks += [
                optimizer.register_step_pre_hook(torch.compiler.disable(self._before)),
                optimizer.register_step_post_hook(torch.compiler.disable(self._after)),
            ]

    def detach(self) -> None:
        while self._attached:
            self._modules[self._attached.pop().name]._connect(None)
        while self._hooks:
            self._hooks.pop().remove()

    def clear_state(self, optimizer: Optimizer | None) -> None:
        """Of the rows that this optimizer trains, or of all."""
        for embedding in self._of(optimizer) if optimizer else self._attached:
            embedding.clear_state()

    def _of(self, optimizer: Optimizer) -> list["AttachedEmbedding"]:
        own = set(map(id, groups.parameters(optimizer)))
        return [each for each in self._attached if id(self._modules[each.name]._anchor) in own]

    def _before(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        """Take the gradients as late as can be: in a closure, which follows the user's hooks."""
        if type(optimizer) in groups.RULES:  # a subclass may run these hooks twice in a step
            self._taken.clear()
        elif not closure_of(args, kwargs):  # and may not accept one
            return self._take(optimizer, None)
        return with_closure_wrapped(args, kwargs, partial(self._take, optimizer))

    def _take(self, optimizer: Optimizer, closure: Callable[[], Any] | None) -> Any:
        loss = closure() if closure else None
        for embedding in self._of(optimizer) if len(self._optimizers) > 1 else self._attached:
            module = self._modules[embedding.name]
            if taken := module._take_gradients():
                anchor = module._anchor
                assert anchor.grad is not None
                self._taken[embedding] = *taken, anchor.grad
                # The anchor must stay at 0, where no penalty pulls on it. NaN still shows.
                anchor.grad = anchor.grad * 0
        return loss

    def _after(self, optimizer: Optimizer, args: object, kwargs: object) -> None:
        # A GradScaler leaves both the unscaling and the skipping to a fused optimizer.
        scale, skip = (getattr(optimizer, name, None) for name in ("grad_scale", "found_inf"))
        while self._taken:
            embedding, (ids, gradients, norm) = self._taken.popitem()
            anchor = self._modules[embedding.name]._anchor
            anchor.grad = norm
            if not skip and (rule := self._rule(embedding.name)):
                embedding.push(ids, gradients if scale is None else gradients / scale.item(), rule)

    def _rule(self, name: str) -> Rule | None:
        """Its own, or else that of its anchor's group at this moment."""
        module = self._modules[name]
        if not self._optimizers:
            return module._rule
        anchor = module._anchor
        places = (
            (each, *group) for each in self._optimizers for group in enumerate(each.param_groups)
        )
        for optimizer, number, group in places:
            if any(param is anchor for param in group["params"]):
                if not module._rule and type(optimizer) not in groups.RULES:
                    raise UsageError(
                        f"the servers can't reproduce {type(optimizer).__name__} for embedding "
                        f"{name!r}; give it a rule of its own, such as optimizer=aps.Adagrad(0.1)",
                        tensor=name,
                    )
                return module._rule or groups.rules(optimizer)[number]
        if anchor.requires_grad:
            raise UsageError(
                f"the attached optimizer lacks embedding {name!r}; give it all of "
                "model.parameters(), even if the embedding has an optimizer= of its own, or "
                "freeze the embedding with requires_grad_(False)",
                tensor=name,
            )
        return module._rule


class AttachedEmbedding:
    """One module's `Source`: its rows, as a key. A pull follows the pushes before it."""

    def __init__(
        self, name: str, module: BaseEmbedding, keys: KeyTables, call: Call, queue: Queue
    ) -> None:
        self.name, self._module = name, module
        self._keys, self._call, self._queue = keys, call, queue
        self._dtype, self._ruled = module._anchor.dtype, False
        self._prefetched: deque[Prefetch] = deque(maxlen=PREFETCHES)
        self._steps = 0

    def declare(self, rule: Rule | None) -> None:
        module, self._ruled = self._module, rule is not None
        shape, dtype = (module.num_embeddings, module.embedding_dim), dtype_of(module._anchor)
        self._call(self._keys.init_rows(self.name, shape, dtype, rule, module._scatter))

    def require_rows(self) -> None:
        """Raise unless the job has this embedding, in this shape."""
        self.pull(torch.tensor([self._module.num_embeddings - 1]))

    def prefetch(self, ids: Tensor) -> None:
        self._prefetched.append(self._begin_pull(ids))

    def pull(self, ids: Tensor) -> Tensor:
        *_, rows, queued = self._claim(ids) or self._begin_pull(ids)

        async def arrive() -> None:
            """After an outage it is called again, and the first pull has failed."""
            await (queued.pop() if queued else self._pull_into(rows, ids)())

        self._call(arrive)
        return rows

    def clear_state(self) -> None:
        self._call(partial(self._keys.clear_state, self.name))

    def assign(self, ids: Tensor, values: Tensor) -> None:
        self._prefetched.clear()
        queue = self._keys.assign_rows(self.name, ids, torch.as_tensor(values).to(self._dtype))

        async def assign() -> None:
            await queue()

        self._call(assign)

    def push(self, ids: Tensor, gradients: Tensor, rule: Rule) -> None:
        """Only queues it. The next pull follows it, and the next wait raises its failure."""
        self._steps += 1
        if not self._ruled:  # it was frozen until now
            self.declare(rule)
        if (padding := self._module.padding_idx) is not None:
            ids, gradients = ids[ids != padding], gradients[ids != padding]
        step_rule = None if self._module._rule else rule  # the table has a module's own rule
        push = self._keys.push_rows(self.name, ids, gradients.to("cpu", self._dtype), step_rule)
        if step_rule and not self._keys.is_equipped(self.name, step_rule):
            self._call(partial(self._keys.equip, self.name, step_rule))
        self._queue(push)

    def _begin_pull(self, ids: Tensor) -> Prefetch:
        rows = torch.empty(len(ids), self._module.embedding_dim, dtype=self._dtype, device="cpu")
        pull, queued = self._pull_into(rows, ids), list[Operation]()
        self._queue(lambda: queued.append(pull()))
        return Prefetch(ids, self._steps, rows, queued)

    def _pull_into(self, rows: Tensor, ids: Tensor) -> Callable[[], Operation]:
        return self._keys.call(self._keys.pulls(self.name, rows, ids), 0)

    def _claim(self, ids: Tensor) -> Prefetch | None:
        for place, each in enumerate(self._prefetched):
            if self._steps - each.step <= PREFETCHES and torch.equal(ids, each.ids):
                del self._prefetched[place]
                return each
        return None
