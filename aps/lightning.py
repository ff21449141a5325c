"""Lightning's `Trainer`, as one of a job's workers. See docs/how-to/trainers.md."""

from typing import Any

from lightning import pytorch as pl

from aps.torch.trainers import BaseCallback, Run

__all__ = ["Callback"]


class Callback(BaseCallback, pl.Callback):
    """`Trainer(callbacks=[aps.lightning.Callback()])`. The options are `attach`'s."""

    def on_train_start(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        configs = trainer.lr_scheduler_configs if module.automatic_optimization else ()
        schedulers = [c.scheduler for c in configs if (c.interval, c.frequency) == ("step", 1)]
        last = trainer.max_steps // _turns(trainer) if trainer.max_steps > 0 else _last(trainer)
        steps = (step := _step(trainer)), last
        self._run = Run(module, trainer.optimizers, schedulers, steps, self._options)
        _move(trainer, self._run.step - step)

    def on_train_batch_start(self, trainer: pl.Trainer, *rest: Any) -> None:
        assert self._run
        self._run.before_step()

    def on_train_batch_end(self, trainer: pl.Trainer, *rest: Any) -> None:
        assert self._run
        while self._run.step < _step(trainer):
            _move(trainer, self._run.after_step())
        if self._run.is_at_end:  # ahead of the last validation and the last checkpoint
            self._run.meet()
            trainer.should_stop = True

    def on_save_checkpoint(self, trainer: pl.Trainer, *rest: Any) -> None:
        if self._run:
            self._run.save()

    def on_train_end(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        run, self._run = self._run, None
        if run:
            run.finish()

    def on_exception(
        self, trainer: pl.Trainer, module: pl.LightningModule, exception: BaseException
    ) -> None:
        run, self._run = self._run, None
        if run:
            run.abandon(exception)


def _turns(trainer: pl.Trainer) -> int:
    """Lightning counts a step of each optimizer."""
    return max(len(trainer.optimizers), 1)


def _step(trainer: pl.Trainer) -> int:
    return trainer.global_step // _turns(trainer)


def _last(trainer: pl.Trainer) -> float:
    """Only the trainer's own stepping takes a known number of steps in each epoch."""
    known = trainer.lightning_module.automatic_optimization
    steps = trainer.estimated_stepping_batches if known else 0
    return steps if steps > 0 else float("inf")


def _move(trainer: pl.Trainer, steps: int) -> None:
    """`global_step` has no setter."""
    loop = trainer.fit_loop.epoch_loop
    if trainer.lightning_module.automatic_optimization:
        counts = loop.automatic_optimization.optim_progress.optimizer.step.total
    else:
        counts = loop.manual_optimization.optim_step_progress.total
    counts.ready += steps * _turns(trainer)
    counts.completed += steps * _turns(trainer)
    loop._batches_that_stepped += steps
