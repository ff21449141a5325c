"""An attached model's embeddings: each is a key of rows, named as torch names its weight."""

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from aps.base.errors import UsageError
from aps.clientside.keys.ring import Keyring
from aps.clientside.keys.selection import Selection
from aps.clientside.membership import Membership
from aps.coq import Operation
from aps.protocol.frames import ASSIGN, GRAD
from aps.protocol.messages import Terms
from aps.spec.rules import Rule
from aps.torch import groups
from aps.torch.inventory import dtype_of, path, unwrapped
from aps.torch.modules import Rows
from aps.torch.training import Call, closure_of, with_closure_wrapped

PREFETCHES = 8  # kept per module, each for at most as many steps

Queue = Callable[[Callable[[], object]], None]  # has the loop make a call, and doesn't wait


class Prefetch(NamedTuple):
    ids: Tensor
    step: int
    rows: Tensor
    queued: list[Operation]  # the pull, once the loop has made it


class Embeddings:
    def __init__(
        self, model: nn.Module, member: Membership, optimizer: Optimizer | None, check_finite: bool
    ) -> None:
        found = unwrapped(model).named_modules()
        self._modules = {path(n, "weight"): each for n, each in found if isinstance(each, Rows)}
        self._member, self._optimizer, self._ring = member, optimizer, Keyring(member, check_finite)
        self._keys: list[Key] = []
        self._hooks: list[RemovableHandle] = []
        self._taken: dict[Key, tuple[Tensor, Tensor, Tensor]] = {}  # and the anchor's
        for name, module in self._modules.items():
            if module._source:
                raise UsageError(f"embedding {name!r} is attached already; stop() that client")
            self._rule(name)

    def attach(self, call: Call, queue: Queue) -> None:
        for name, module in self._modules.items():
            self._keys.append(key := Key(name, module, self._member, self._ring, call, queue))
            key.open(self._rule(name))
            module._source = key
        if (optimizer := self._optimizer) and self._keys:
            self._hooks = [
                optimizer.register_step_pre_hook(torch.compiler.disable(self._before)),
                optimizer.register_step_post_hook(torch.compiler.disable(self._after)),
            ]

    def detach(self) -> None:
        while self._keys:
            self._keys.pop().module._source = None
        while self._hooks:
            self._hooks.pop().remove()

    def _before(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        """Take the gradients as late as can be: in a closure, which follows the user's hooks."""
        if type(optimizer) in groups.RULES:  # a subclass may run these hooks twice in a step
            self._taken.clear()
        elif not closure_of(args, kwargs):  # and may not accept one
            return self._take(None)
        return with_closure_wrapped(args, kwargs, self._take)

    def _take(self, closure: Callable[[], Any] | None) -> Any:
        loss = closure() if closure else None
        for key in self._keys:
            if taken := key.module._take_gradients():
                anchor = key.module._anchor
                assert anchor.grad is not None
                self._taken[key] = *taken, anchor.grad
                # The anchor must stay at 0, where no penalty pulls on it. NaN still shows.
                anchor.grad = anchor.grad * 0
        return loss

    def _after(self, optimizer: Optimizer, args: object, kwargs: object) -> None:
        # A GradScaler leaves both the unscaling and the skipping to a fused optimizer.
        scale, skip = (getattr(optimizer, name, None) for name in ("grad_scale", "found_inf"))
        while self._taken:
            key, (ids, gradients, norm) = self._taken.popitem()
            key.module._anchor.grad = norm
            if not skip and (rule := self._rule(key.name)):
                key.push(ids, gradients if scale is None else gradients / scale.item(), rule)

    def _rule(self, name: str) -> Rule | None:
        """Its own, or else that of its anchor's group at this moment."""
        module, optimizer = self._modules[name], self._optimizer
        if not optimizer:
            return module._rule
        anchor = module._anchor
        for number, group in enumerate(optimizer.param_groups):
            if any(param is anchor for param in group["params"]):
                if not module._rule and type(optimizer) not in groups.RULES:
                    raise UsageError(
                        f"the servers can't reproduce {type(optimizer).__name__} for embedding "
                        f"{name!r}; give it a rule of its own, such as optimizer=aps.Adagrad(0.1)"
                    )
                return module._rule or groups.rules(optimizer)[number]
        if anchor.requires_grad:
            raise UsageError(
                f"the attached optimizer lacks embedding {name!r}; give it all of "
                "model.parameters(), even if the embedding has an optimizer= of its own, or "
                "freeze the embedding with requires_grad_(False)"
            )
        return module._rule


class Key:
    def __init__(
        self, name: str, module: Rows, member: Membership, ring: Keyring, call: Call, queue: Queue
    ) -> None:
        self.name, self.module = name, module
        self._member, self._ring, self._call, self._queue = member, ring, call, queue
        self._dtype, self._ruled = module._anchor.dtype, False
        self._prefetched: deque[Prefetch] = deque(maxlen=PREFETCHES)
        self._steps = 0
        self._equipped: set[tuple[int, tuple[str, ...]]] = set()  # by session and state

    def open(self, rule: Rule | None) -> None:
        module, self._ruled = self.module, rule is not None
        shape, dtype = (module.num_embeddings, module.embedding_dim), dtype_of(module._anchor)
        if self._member.options.readonly:
            self.pull(torch.tensor([module.num_embeddings - 1]))  # which checks its shape
        else:
            self._call(self._ring.init_rows(self.name, shape, dtype, rule, module._scatter))

    def prefetch(self, ids: Tensor) -> None:
        self._prefetched.append(self._begin_pull(ids))

    def pull(self, ids: Tensor) -> Tensor:
        *_, rows, queued = self._claim(ids) or self._begin_pull(ids)

        async def arrive() -> None:
            for operation in queued:
                await operation

        self._call(arrive)
        return rows

    def assign(self, ids: Tensor, values: Tensor) -> None:
        self._prefetched.clear()
        moves = self._ring.writes(ASSIGN, self.name, torch.as_tensor(values).to(self._dtype), ids)

        async def assign() -> None:
            await self._ring.call(moves, 0)()

        self._call(assign)

    def push(self, ids: Tensor, gradients: Tensor, rule: Rule) -> None:
        """Only queues it. The next pull follows it, and the next wait raises its failure."""
        self._steps += 1
        if not self._ruled:  # it was frozen until now
            self.open(rule)
        if (padding := self.module.padding_idx) is not None:
            ids, gradients = ids[ids != padding], gradients[ids != padding]
        [move] = self._ring.writes(GRAD, self.name, gradients.to("cpu", self._dtype), ids)
        assert isinstance(move[2], Selection)
        if not self.module._rule:
            move[2].terms, session = Terms(rules=(rule.spec(),), groups=(0,)), self._member.session
            if session.monitor.error or (session.id, rule.live_state()) not in self._equipped:
                self._call(partial(self._ring.equip, self.name, rule.spec()))
                self._equipped.add((self._member.session.id, rule.live_state()))
        self._queue(self._ring.call([move], 0))

    def _begin_pull(self, ids: Tensor) -> Prefetch:
        rows = torch.empty(len(ids), self.module.embedding_dim, dtype=self._dtype, device="cpu")
        pull, queued = self._ring.call(self._ring.pulls(self.name, rows, ids), 0), list[Operation]()
        self._queue(lambda: queued.append(pull()))
        return Prefetch(ids, self._steps, rows, queued)

    def _claim(self, ids: Tensor) -> Prefetch | None:
        for place, each in enumerate(self._prefetched):
            if self._steps - each.step <= PREFETCHES and torch.equal(ids, each.ids):
                del self._prefetched[place]
                return each
        return None
