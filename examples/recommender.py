"""Train a click predictor on Parquet files laid out like Criteo's logs.

    python examples/recommender.py DATA
    torchrun --nproc-per-node 2 examples/recommender.py DATA

DATA holds a folder `day=0`, `day=1`, ... for each day, with the columns `label`, `int_0` to
`int_12` and `cat_0` to `cat_25`. If DATA does not exist, made-up clicks are written there. The last
day is held out. No row becomes a Python object on its way from the files to the model.
"""

import argparse
import os
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import torch
import torch.distributed as dist
from torch import nn

import spdl_nodes as sn
from spdl_nodes import tables as T

COUNTS = [f"int_{number}" for number in range(13)]
CATEGORIES = [f"cat_{number}" for number in range(26)]


def make_loaders(args, device):
    last_day = max(int(folder.name.removeprefix("day=")) for folder in args.data.glob("day=*"))
    steps = T.Compose(
        T.Clip(COUNTS, min=0),
        T.Log(COUNTS, offset=1),
        T.Hash(CATEGORIES, args.buckets),
        T.ToTensors(
            label=T.Dense("label", torch.float32),
            counts=T.Dense(COUNTS, fill=0),
            known=T.Valid(COUNTS),
            categories=T.Jagged(CATEGORIES),  # A missing category is an empty bag.
        ),
    )

    def days(numbers, **options):
        files = [path for day in numbers for path in sorted(args.data.glob(f"day={day}/*.parquet"))]
        columns = ["label", *COUNTS, *CATEGORIES]
        return sn.read_parquet(files, columns, batch_size=args.batch_size, **options)

    def to_model(batches):
        return batches.map(steps, workers=args.workers).prefetch(2).to_device(device)

    train = days(range(last_day), drop_last=True).shuffle(seed=0).shard()
    return to_model(train), to_model(days([last_day]).shard(tail="exact"))


class ClickModel(nn.Module):
    """A small DLRM: an embedding for each feature, their dot products, and a perceptron."""

    def __init__(self, buckets, width=8):
        super().__init__()
        features = len(CATEGORIES) + 1
        self.buckets = buckets
        self.embeddings = nn.EmbeddingBag(
            len(CATEGORIES) * buckets, width, include_last_offset=True
        )
        nn.init.normal_(self.embeddings.weight, std=0.05)
        self.bottom = nn.Sequential(nn.Linear(2 * len(COUNTS), width), nn.ReLU())
        self.top = nn.Sequential(
            nn.Linear(features * (width + features), 64), nn.ReLU(), nn.Linear(64, 1)
        )

    def forward(self, batch):
        rows, ids, offsets = len(batch["label"]), *batch["categories"].values()
        # The ids come feature by feature, and each feature has its own part of the one table.
        feature = torch.repeat_interleave(offsets[::rows].diff(), output_size=len(ids))
        bags = self.embeddings(ids + feature * self.buckets, offsets)
        dense = self.bottom(torch.cat([batch["counts"], batch["known"]], 1))
        vectors = torch.cat([dense[None], bags.unflatten(0, (-1, rows))]).transpose(0, 1)
        return self.top(torch.cat([vectors, vectors @ vectors.mT], 2).flatten(1)).squeeze(1)


def loss_of(model, batch, reduction="mean"):
    return nn.functional.binary_cross_entropy_with_logits(
        model(batch), batch["label"], reduction=reduction
    )


@torch.no_grad()
def log_loss(model, loader, device):
    sums = torch.zeros(2, dtype=torch.float64, device=device)
    for batch in loader:
        sums[0] += loss_of(model, batch, "sum")
        sums[1] += len(batch["label"])
    if dist.is_initialized():
        dist.all_reduce(sums)
    return (sums[0] / sums[1]).item()


def write_clicks(folder, days=4, rows=50_000):
    """A click depends on one count and one category, so the model has something to learn."""
    rng = np.random.default_rng(0)
    names = pa.array([f"{name:08x}" for name in rng.integers(2**32, size=100)])
    for day in range(days):
        counts, kinds = rng.geometric(0.1, (13, rows)) - 2, rng.integers(100, size=(26, rows))
        chance = 0.05 + 0.6 * (kinds[0] % 2) + 0.3 * (counts[0] > 8)
        columns = {"label": (rng.random(rows) < chance).astype(np.int8)}
        for name, values in zip(COUNTS + CATEGORIES, [*counts, *kinds], strict=True):
            column = pa.array(values, mask=rng.random(rows) < 0.05)
            columns[name] = pc.take(names, column) if name in CATEGORIES else column
        (folder / f"day={day}").mkdir(parents=True)
        pq.write_table(
            pa.table(columns), folder / f"day={day}" / "0.parquet", row_group_size=10_000
        )


def train(args):
    """Return the log loss on the last day."""
    device = torch.device("cpu")
    if torch.cuda.is_available():
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))))
    if dist.is_torchelastic_launched():
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    is_first = not dist.is_initialized() or dist.get_rank() == 0
    if is_first and not args.data.exists():
        write_clicks(args.data)

    torch.manual_seed(0)
    trained = model = ClickModel(args.buckets).to(device)
    if dist.is_initialized():
        dist.barrier()
        trained = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
    train_loader, held_out = make_loaders(args, device)
    with train_loader, held_out:
        for epoch in range(args.epochs):
            for batch in train_loader:
                optimizer.zero_grad()
                loss_of(trained, batch).backward()
                optimizer.step()
            loss = log_loss(model, held_out, device)
            if is_first:
                print(f"epoch {epoch + 1}: {len(train_loader)} steps, held-out log loss {loss:.4f}")
    if dist.is_initialized():
        dist.destroy_process_group()
    return loss


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, help="a folder that holds day=0/, day=1/, ...")
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--batch-size", type=int, default=2048, help="rows a step, on each rank")
    parser.add_argument("--buckets", type=int, default=10_000, help="embeddings of each category")
    parser.add_argument("--workers", type=int, default=2)
    return train(parser.parse_args(argv))


if __name__ == "__main__":
    main()
