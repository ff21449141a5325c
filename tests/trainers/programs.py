"""A 40-step run under either trainer: `programs KIND FOLDER [alone] [DIE_AT]`.

It resumes from the trainer's own last checkpoint, and leaves its step and weights in FOLDER.
"""

import os
import signal
import sys
from pathlib import Path

import torch
from torch import nn

kind, folder, *rest = sys.argv[1:]
folder, alone = Path(folder), "alone" in rest
last_step = int(rest[-1]) if rest and rest[-1].isdecimal() else None
STEPS, SAVE_EVERY = 40, 10

torch.manual_seed(0)
data = [{"x": x, "labels": x.sum()} for x in torch.randn(40, 4)]
network = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))


def loss_of(x, labels):
    return (network(x).squeeze(1) - labels).square().mean()


def maybe_die(step):
    if step == last_step:
        os.kill(os.getpid(), signal.SIGKILL)


def with_transformers():
    import transformers

    import aps.transformers

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.network = network

        def forward(self, x, labels):
            return {"loss": loss_of(x, labels)}

    class Mishap(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **parts):
            maybe_die(state.global_step)

    arguments = transformers.TrainingArguments(
        str(folder),
        max_steps=STEPS,
        learning_rate=0.02,
        warmup_steps=5,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        save_steps=SAVE_EVERY,
        logging_steps=SAVE_EVERY,
        disable_tqdm=True,
        use_cpu=True,
    )
    callbacks = [] if alone else [aps.transformers.Callback(), Mishap()]
    trainer = transformers.Trainer(Model(), arguments, train_dataset=data, callbacks=callbacks)
    trainer.train(resume_from_checkpoint=any(folder.glob("checkpoint-*")) or None)
    assert (folder / f"checkpoint-{STEPS}").exists()
    return trainer.state.global_step


def with_lightning():
    import lightning

    import aps.lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = network

        def training_step(self, batch):
            maybe_die(self.global_step)
            return loss_of(**batch)

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters())
            scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, STEPS)
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    saving = lightning.pytorch.callbacks.ModelCheckpoint(
        folder, "last", save_on_train_epoch_end=True, enable_version_counter=False
    )
    trainer = lightning.Trainer(
        max_steps=STEPS,
        accelerator="cpu",
        logger=False,
        enable_progress_bar=False,
        gradient_clip_val=1,
        callbacks=[saving] if alone else [saving, aps.lightning.Callback()],
    )
    saved = next(folder.glob("last.ckpt"), None)
    # Every batch is the same, since Lightning's own resuming doesn't keep the order of batches.
    trainer.fit(Module(), torch.utils.data.DataLoader(data[:4] * 10, 4), ckpt_path=saved)
    return trainer.global_step


steps = {"transformers": with_transformers, "lightning": with_lightning}[kind]()
torch.save((steps, network.state_dict()), folder / "result.pt")
