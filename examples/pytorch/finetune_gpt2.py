"""Fine-tune distilgpt2 on a text file, with Hugging Face's Trainer.

pip install transformers accelerate
aps run --servers 2 --workers 2 -- python examples/pytorch/finetune_gpt2.py README.md
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

import torch
import transformers

import aps.transformers

LENGTH = 64  # tokens per sample

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("text", type=Path, help="a file in UTF-8")
parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
parser.add_argument("--steps", type=int, default=30, help="per worker")
parser.add_argument("--save", type=Path, help="a folder for the result")
args = parser.parse_args()

tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
tokens = torch.tensor(tokenizer.encode(args.text.read_text("utf-8-sig"), verbose=False))
if len(tokens) < 20 * LENGTH:
    sys.exit(f"{args.text} has {len(tokens)} tokens; give a text with {20 * LENGTH} or more")
samples = [{"input_ids": ids, "labels": ids} for ids in tokens.unfold(0, LENGTH, LENGTH)]
held_out, training = samples[::10], [s for number, s in enumerate(samples) if number % 10]

model = transformers.AutoModelForCausalLM.from_pretrained(args.model)
rank, workers = int(os.environ.get("APS_RANK", 0)), int(os.environ.get("APS_WORKERS", 1))

with tempfile.TemporaryDirectory() as scratch:
    trainer = transformers.Trainer(
        model,
        transformers.TrainingArguments(
            scratch,
            max_steps=args.steps,
            learning_rate=1e-4,
            per_device_train_batch_size=2,
            logging_steps=10,
            save_strategy="no",
            disable_tqdm=True,
            dataloader_pin_memory=False,
        ),
        train_dataset=training[rank::workers],
        eval_dataset=held_out,
        callbacks=[aps.transformers.Callback()],
    )
    before = rank == 0 and trainer.evaluate()["eval_loss"]
    trainer.train()
    if rank == 0:
        print(f"held-out loss went from {before:.3f} to {trainer.evaluate()['eval_loss']:.3f}")
        if args.save:
            model.save_pretrained(args.save)
            tokenizer.save_pretrained(args.save)
