"""ImageNet training with a modern recipe, and validation that counts each image exactly once.

    python examples/imagenet.py DATA
    torchrun --standalone --nproc-per-node 8 examples/imagenet.py DATA
    python examples/imagenet.py DATA --evaluate

DATA holds `train/` and `val/`, each with one sub-folder a class. The recipe is TrivialAugment,
erasing, MixUp or CutMix, label smoothing, a warm-up and cosine schedule, and training on smaller
crops than validation uses. A second run goes on from the checkpoint, on any number of ranks.
"""

import argparse
import math
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torchvision.models import get_model

import spdl_nodes as sn
from spdl_nodes import vision as V

NORMALIZE = V.Normalize(mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225))


def training_batches(folder, args, batch_size, device):
    classes = len(folder.classes)
    image = [
        # One native call a sample, in the workers.
        V.RandomResizedCrop(args.train_size),
        V.RandomHorizontalFlip(),
        V.TrivialAugmentWide(interpolation="bilinear"),
        V.RandomErasing(p=0.1, value=(124, 116, 104)),  # The mean, which normalises to about zero.
        # Bytes cross the bus, and the rest runs on the device.
        V.ToDevice(device),
        NORMALIZE,
        V.RandomChoice([V.MixUp(alpha=0.2, num_classes=classes), V.CutMix(num_classes=classes)]),
    ]
    return (
        folder.shuffle(seed=0)
        .shard()
        .batch(batch_size, drop_last=True)
        # A damaged file gives way to another image, so that all ranks keep in step.
        .fields(image=image, workers=args.workers, on_error="replace", max_failures=100)
        .prefetch(2)
        .to_device(device)
    )


def validation_batches(folder, args, batch_size, device):
    image = [V.Resize(args.val_size * 232 // 224), V.CenterCrop(args.val_size)]
    return (
        folder.shard(tail="exact")  # No padding, so no image counts twice.
        .batch(batch_size)
        .fields(image=image, workers=args.workers)
        .prefetch(2)
        .to_device(device)
        .map(NORMALIZE, key="image")
    )


@torch.no_grad()
def validate(model, batches, device):
    """`model` is not wrapped in DDP, so ranks need not take the same number of steps."""
    if dist.is_initialized():
        for buffer in model.buffers():  # Each rank's batch norms have seen other last batches.
            dist.broadcast(buffer, 0)
    model.eval()
    totals = torch.zeros(4, dtype=torch.float64, device=device)
    for batch in batches:
        logits, labels = model(batch["image"]), batch["label"]
        hits = logits.topk(min(5, logits.shape[1])).indices == labels[:, None]
        totals[0] += len(labels)
        totals[1] += nn.functional.cross_entropy(logits, labels, reduction="sum")
        totals[2] += hits[:, 0].sum()
        totals[3] += hits.sum()
    model.train()
    if dist.is_initialized():
        dist.all_reduce(totals)
    loss, top1, top5 = (totals[1:] / totals[0]).tolist()
    return f"{int(totals[0])} images, loss {loss:.5f}, top-1 {top1:.2%}, top-5 {top5:.2%}"


def make_optimizer(model, args, steps_per_epoch):
    weights = [each for each in model.parameters() if each.ndim > 1]
    others = [each for each in model.parameters() if each.ndim <= 1]
    groups = [{"params": weights, "weight_decay": 2e-5}, {"params": others}]
    optimizer = torch.optim.SGD(groups, lr=0.5 * args.global_batch / 1024, momentum=0.9)
    steps = args.epochs * steps_per_epoch
    warm_up = min(5 * steps_per_epoch, steps // 10)

    def share(step):
        if step < warm_up:
            return (step + 1) / warm_up
        return (1 + math.cos(math.pi * (step - warm_up) / (steps - warm_up))) / 2

    return optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, share)


def save(path, parts, rank):
    states = {name: part.state_dict() for name, part in parts.items()}  # Every rank takes part.
    if rank == 0:
        # Renamed into place, so that a kill while saving leaves the previous checkpoint whole.
        torch.save(states, path.with_suffix(".partial"))
        path.with_suffix(".partial").replace(path)


def run(args, device):
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    say = print if rank == 0 else lambda _: None
    if args.global_batch % ranks:
        raise SystemExit(f"{ranks} ranks cannot share a --global-batch of {args.global_batch}")
    batch_size = args.global_batch // ranks
    val_folder = sn.image_folder(args.data / "val")
    val = validation_batches(val_folder, args, batch_size, device)
    torch.manual_seed(0)
    model = get_model(args.model, num_classes=len(val_folder.classes))
    model.to(device, memory_format=torch.channels_last)
    if args.evaluate:
        model.load_state_dict(torch.load(args.checkpoint, map_location="cpu")["model"])
        say(validate(model, val, device))
        return

    train_folder = sn.image_folder(args.data / "train")
    if train_folder.classes != val_folder.classes:
        raise SystemExit("train/ and val/ must have the same sub-folders")
    train = training_batches(train_folder, args, batch_size, device)
    if len(train) == 0:
        raise SystemExit(f"train/ has {len(train_folder)} images; use a smaller --global-batch")
    optimizer, schedule = make_optimizer(model, args, len(train))
    parts = {"model": model, "optimizer": optimizer, "schedule": schedule}
    parts["data"] = sn.Checkpoint(train)
    if args.checkpoint.exists():
        saved = torch.load(args.checkpoint, map_location="cpu")
        for name, part in parts.items():
            part.load_state_dict(saved[name])
        say(f"Resuming from {args.checkpoint} after step {schedule.last_epoch}")

    parallel = DistributedDataParallel(model) if dist.is_initialized() else model
    with train, val:
        for epoch in range(train.epoch, args.epochs):
            train.set_epoch(epoch)
            for batch in train:
                with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
                    logits = parallel(batch["image"])
                    loss = nn.functional.cross_entropy(logits, batch["label"], label_smoothing=0.1)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                schedule.step()
                if schedule.last_epoch % args.save_every == 0:
                    save(args.checkpoint, parts, rank)
            save(args.checkpoint, parts, rank)
            say(f"epoch {epoch + 1}: {validate(model, val, device)}")


def parse_arguments(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, help="a folder that holds train/ and val/")
    parser.add_argument("--model", default="resnet50", help="a name from torchvision.models")
    parser.add_argument("--epochs", type=int, default=100)
    parser.add_argument("--global-batch", type=int, default=256, help="over all ranks")
    parser.add_argument("--train-size", type=int, default=176)
    parser.add_argument("--val-size", type=int, default=224)
    parser.add_argument("--workers", type=int, help="for each rank; by default, it adapts")
    parser.add_argument("--checkpoint", type=Path, default=Path("imagenet.pt"))
    parser.add_argument("--save-every", type=int, default=1000, metavar="STEPS")
    parser.add_argument("--evaluate", action="store_true", help="only validate the checkpoint")
    args = parser.parse_args(argv)
    args.workers = "auto" if args.workers is None else args.workers
    return args


def main(argv=None):
    args, device = parse_arguments(argv), torch.device("cpu")
    if torch.cuda.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", 1)):
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
    if dist.is_torchelastic_launched():
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    run(args, device)
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
