"""DDP training that can be killed at any moment, and restarted on any number of ranks.

    torchrun --standalone --nproc-per-node 4 examples/ddp_train.py RUN --kill-at 14
    torchrun --standalone --nproc-per-node 3 examples/ddp_train.py RUN

The second job goes on from the last checkpoint in the folder RUN. It gets the global batches and
the augmentations that the first would have had, so it ends with the same weights.
"""

import argparse
import os
import signal
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import spdl_nodes as sn


class Spirals:
    """Points on three arms, each labelled with its arm."""

    def __len__(self):
        return 1200

    def __getitem__(self, index):
        arm, radius = index % 3, torch.tensor(0.3 + 2 * index / len(self))
        angle = 1.5 * radius + arm * 2 * torch.pi / 3
        return radius * torch.stack([angle.cos(), angle.sin()]), arm


def jitter(point, rng):
    return point + torch.from_numpy(rng.normal(0, 0.05, 2)).float()


def make_loaders(batch_size, device):
    train, val = sn.source(Spirals()).split([0.9, 0.1])
    train = train.shuffle(seed=0).shard().random_map(jitter, key=0)
    train = train.batch(batch_size, drop_last=True)
    # Padding gives every rank the same number of batches, and the mask leaves it out of the score.
    val = val.shard(tail="mask").batch(batch_size)
    return train.collate().prefetch().to_device(device), val.collate().to_device(device)


@torch.no_grad()
def accuracy(model, val, device):
    totals = torch.zeros(2, device=device)
    for (points, labels), valid in val:
        totals[0] += (model(points).argmax(1) == labels)[valid].sum()
        totals[1] += valid.sum()
    dist.all_reduce(totals)
    return (totals[0] / totals[1]).item()


def save(path, parts, step):
    states = {name: part.state_dict() for name, part in parts.items()}  # Every rank takes part.
    if dist.get_rank() == 0:
        # Renamed into place, so that a kill while saving leaves the previous checkpoint whole.
        torch.save({**states, "step": step}, path.with_suffix(".partial"))
        path.with_suffix(".partial").replace(path)


def train_model(args, device):
    rank, world_size = dist.get_rank(), dist.get_world_size()
    if args.global_batch % world_size:
        raise SystemExit(f"{world_size} ranks cannot share a --global-batch of {args.global_batch}")
    train, val = make_loaders(args.global_batch // world_size, device)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 3)).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    parts = {"model": model, "optimizer": optimizer, "data": sn.Checkpoint(train)}

    path, step = args.run / "checkpoint.pt", 0
    args.run.mkdir(parents=True, exist_ok=True)
    if path.exists():
        saved = torch.load(path, map_location="cpu")
        step = saved["step"]
        for name, part in parts.items():
            part.load_state_dict(saved[name])

    parallel = DistributedDataParallel(model)
    for epoch in range(train.epoch, args.epochs):
        train.set_epoch(epoch)
        for points, labels in train:
            optimizer.zero_grad()
            nn.functional.cross_entropy(parallel(points), labels).backward()
            optimizer.step()
            step += 1
            if step % args.save_every == 0:
                save(path, parts, step)
            if step == args.kill_at and rank == 0:
                os.kill(os.getpid(), signal.SIGKILL)
        score = accuracy(model, val, device)
        if rank == 0:
            print(f"epoch {epoch}, step {step}, {world_size} ranks: accuracy {score:.3f}")
    save(path, parts, step)


def parse_arguments(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("run", type=Path, help="the folder for the checkpoint")
    parser.add_argument("--epochs", type=int, default=6)
    parser.add_argument("--global-batch", type=int, default=60)
    parser.add_argument("--save-every", type=int, default=5, help="in steps")
    parser.add_argument("--kill-at", type=int, help="kill rank 0 after this step")
    return parser.parse_args(arguments)


def main():
    args, device = parse_arguments(), torch.device("cpu")
    if not dist.is_torchelastic_launched():
        raise SystemExit("start this script with: torchrun --standalone --nproc-per-node 2 ...")
    if torch.cuda.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", 1)):
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    train_model(args, device)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
