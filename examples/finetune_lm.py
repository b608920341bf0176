"""Fine-tune a small language model on prompts and responses, with our loader and with torch's.

    python examples/finetune_lm.py DATA.jsonl --model distilgpt2

Each line of DATA.jsonl is {"prompt": ..., "response": ...}, and only responses count for the loss.
Both loaders give the same examples. torch's has a fixed number in a batch; ours fills a budget of
tokens with examples of similar length, so less of each step is spent on padding.
"""

import argparse
import json
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer

import spdl_nodes as sn

IGNORED = -100


def example(prompt, response, eos, max_length):
    ids = np.concatenate([prompt, response, [eos]]).astype(np.int64)
    labels = np.where(np.arange(len(ids)) < len(prompt), IGNORED, ids)
    # The end is kept, so that every example has something to learn from.
    return {"input_ids": ids[-max_length:], "labels": labels[-max_length:]}


def our_loader(args, tokenizer):
    eos = tokenizer.eos_token_id
    return (
        sn.read_jsonl(args.data)
        .shuffle(seed=0)
        .tokenize(tokenizer, key="prompt", into="prompt")
        .tokenize(sn.text.Tokenizer(tokenizer, add_special_tokens=False), key="response")
        .map(lambda row: example(row["prompt"], row["tokens"], eos, args.max_length))
        .bucket("input_ids", max_tokens=args.max_tokens)
        .collate(sn.text.Pad(eos))
        .prefetch(2)
    )


class Examples(torch.utils.data.Dataset):
    def __init__(self, path, tokenizer, max_length):
        with open(path, encoding="utf-8") as file:
            self.rows = [json.loads(line) for line in file if line.strip()]
        self.tokenizer, self.max_length = tokenizer, max_length

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        row, tokenizer = self.rows[index], self.tokenizer
        prompt = tokenizer.encode(row["prompt"])
        response = tokenizer.encode(row["response"], add_special_tokens=False)
        return example(prompt, response, tokenizer.eos_token_id, self.max_length)


def pad_examples(examples, eos):
    ids = [torch.from_numpy(each["input_ids"]) for each in examples]
    labels = [torch.from_numpy(each["labels"]) for each in examples]
    return {
        "input_ids": pad_sequence(ids, True, eos),
        "labels": pad_sequence(labels, True, IGNORED),
        "attention_mask": pad_sequence([torch.ones_like(each) for each in ids], True),
    }


def torch_loader(args, tokenizer):
    return torch.utils.data.DataLoader(
        Examples(args.data, tokenizer, args.max_length),
        batch_size=args.max_tokens // args.max_length,  # The most that keeps within the budget.
        shuffle=True,
        num_workers=args.torch_workers,
        collate_fn=partial(pad_examples, eos=tokenizer.eos_token_id),
    )


LOADERS = {"spdl_nodes": our_loader, "torch": torch_loader}


def finetune(name, args):
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(args.model).to(device).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr)
    loader = LOADERS[name](args, AutoTokenizer.from_pretrained(args.model))
    for epoch in range(args.epochs):
        started, losses, tokens, padded = time.perf_counter(), [], 0, 0
        for batch in loader:
            tokens += int(batch["attention_mask"].sum())
            padded += batch["attention_mask"].numel()
            loss = model(**{key: value.to(device) for key, value in batch.items()}).loss
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        print(
            f"{name}, epoch {epoch + 1}: loss {np.mean(losses):.3f}, {len(losses)} steps, "
            f"{tokens} tokens, {1 - tokens / padded:.0%} padding, "
            f"{tokens / (time.perf_counter() - started):.0f} tokens/s"
        )
    if args.output:
        model.save_pretrained(args.output / name)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, help="a JSONL file of prompts and responses")
    parser.add_argument("--model", default="distilgpt2", help="a hub name or a folder")
    parser.add_argument("--loaders", nargs="+", choices=LOADERS, default=list(LOADERS))
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--lr", type=float, default=5e-5)
    parser.add_argument("--max-length", type=int, default=512, help="of an example, in tokens")
    parser.add_argument("--max-tokens", type=int, default=4096, help="in a batch, with padding")
    parser.add_argument("--torch-workers", type=int, default=2)
    parser.add_argument("--output", type=Path, help="a folder for the trained models")
    args = parser.parse_args(argv)
    if args.max_tokens < args.max_length:
        parser.error("--max-tokens must be at least --max-length")
    for name in args.loaders:
        finetune(name, args)


if __name__ == "__main__":
    main()
