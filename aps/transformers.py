"""Hugging Face's `Trainer`, as one of a job's workers. See docs/how-to/trainers.md."""

from typing import Any

import transformers
from transformers import TrainerControl, TrainerState

from aps.base.errors import UsageError
from aps.torch.trainers import BaseCallback, Run

__all__ = ["Callback"]


class Callback(BaseCallback, transformers.TrainerCallback):
    """`Trainer(…, callbacks=[aps.transformers.Callback()])`. The options are `attach`'s."""

    def on_train_begin(
        self, args: Any, state: TrainerState, control: TrainerControl, **parts: Any
    ) -> None:
        if self._run:  # a trainer tells no callback of an exception
            self._run.abandon(UsageError("the trainer has started again"))
        if args.deepspeed:
            raise UsageError("DeepSpeed keeps the optimizer from aps; train without deepspeed=")
        trained = parts["model"], [parts["optimizer"]], [parts["lr_scheduler"]]
        self._run = Run(*trained, (state.global_step, state.max_steps), self._options)
        state.global_step = self._run.step

    def on_pre_optimizer_step(
        self, args: Any, state: TrainerState, control: TrainerControl, **parts: Any
    ) -> None:
        assert self._run
        self._run.before_step()

    def on_step_end(
        self, args: Any, state: TrainerState, control: TrainerControl, **parts: Any
    ) -> None:
        assert self._run
        if moved := self._run.after_step():
            state.global_step += moved
            control.should_training_stop = state.global_step >= state.max_steps
            control.should_save |= control.should_training_stop and args.save_strategy != "no"
        if control.should_training_stop:  # ahead of the last evaluation and the last save
            self._run.meet()

    def on_epoch_end(
        self, args: Any, state: TrainerState, control: TrainerControl, **parts: Any
    ) -> None:
        if self._run and control.should_training_stop:  # perhaps early
            self._run.meet()

    def on_log(self, args: Any, state: TrainerState, control: TrainerControl, **parts: Any) -> None:
        logs = parts["logs"]
        if self._run and (
            losses := {key: logs[key] for key in logs.keys() & {"loss", "eval_loss"}}
        ):
            self._run.client.report(**losses)

    def on_save(
        self, args: Any, state: TrainerState, control: TrainerControl, **parts: Any
    ) -> None:
        if self._run:
            self._run.save()

    def on_train_end(
        self, args: Any, state: TrainerState, control: TrainerControl, **parts: Any
    ) -> None:
        run, self._run = self._run, None
        assert run
        run.finish(keep_weights=args.load_best_model_at_end)
