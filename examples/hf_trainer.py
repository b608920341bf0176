"""Train a tiny language model with transformers' Trainer, on a filtered and shuffled stream.

    python examples/hf_trainer.py --stop-after 30
    python examples/hf_trainer.py

The second run goes on from the last checkpoint, and ends with the loss of a run that was never
stopped. It also runs under torchrun. The model and the data are made up, so nothing is downloaded.
"""

import argparse
from pathlib import Path

import torch
from transformers import (
    GPT2Config,
    GPT2LMHeadModel,
    TrainerCallback,
    TrainingArguments,
    set_seed,
)
from transformers.trainer_utils import get_last_checkpoint

import spdl_nodes as sn

TOKENS, LENGTH = 31, 12


def documents():
    """Stands for reading text: rows of numbers that go up in equal steps."""
    for number in range(400):
        yield [(number + place * (number % 4)) % TOKENS for place in range(LENGTH)]


def as_inputs(tokens):
    return {"input_ids": torch.tensor(tokens), "labels": torch.tensor(tokens)}


class Stop(TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_step_end(self, args, state, control, **_):
        control.should_training_stop |= state.global_step == self.step


def train(args):
    set_seed(0)
    sizes = {"vocab_size": TOKENS, "n_positions": LENGTH, "n_embd": 32, "n_layer": 1, "n_head": 2}
    model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
    # The trainer shards, batches and collates them.
    varied = sn.source(documents).filter(lambda tokens: len(set(tokens)) > 1)
    trainer = sn.hf.Trainer(
        model,
        TrainingArguments(
            args.folder,
            max_steps=args.steps,
            learning_rate=0.01,
            per_device_train_batch_size=16,
            gradient_accumulation_steps=2,
            save_steps=args.save_every,
            use_cpu=not torch.cuda.is_available(),
            report_to=[],
        ),
        train_dataset=varied.shuffle(seed=0, buffer=100).map(as_inputs),
        eval_dataset=varied.map(as_inputs),
        callbacks=[Stop(args.stop_after)],
    )
    trainer.train(get_last_checkpoint(args.folder) if args.folder.exists() else None)
    return trainer.evaluate()["eval_loss"]


def parse_arguments(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--folder", type=Path, default=Path("hf_checkpoints"))
    parser.add_argument("--save-every", type=int, default=7, metavar="STEPS")
    parser.add_argument("--stop-after", type=int, metavar="STEPS")
    return parser.parse_args(argv)


if __name__ == "__main__":
    print(f"the loss is {train(parse_arguments()):.6f}")
