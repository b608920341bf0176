"""Train a classifier on a folder of images, with validation and mid-epoch checkpoints.

    python examples/train_classifier.py DATA

DATA holds `train/` and `val/`, each with one sub-folder a class. Stop the script at any moment and
run it again: it goes on from the last checkpoint, with the very batches it would have had.
"""

import argparse
import os
from pathlib import Path

import torch
from torch import nn
from torchvision.models import resnet18
from tqdm import tqdm

import spdl_nodes as sn
from spdl_nodes import vision as V

NORMALIZE = V.Normalize(mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225))


def make_loaders(args, device):
    train, val = sn.image_folder(args.data / "train"), sn.image_folder(args.data / "val")
    if train.classes != val.classes:
        raise SystemExit(f"train/ has the classes {train.classes}, but val/ has {val.classes}")
    augment = [V.RandomResizedCrop(args.size), V.RandomHorizontalFlip(), NORMALIZE]
    centre = [V.Resize(args.size * 8 // 7), V.CenterCrop(args.size), NORMALIZE]
    train_loader = (
        train.shuffle(seed=0)
        .batch(args.batch_size, drop_last=True)
        .fields(image=augment, workers=args.workers)
        .prefetch(2)
        .to_device(device)
    )
    val_loader = (
        val.batch(args.batch_size)
        .fields(image=centre, workers=args.workers)
        .prefetch(2)
        .to_device(device)
    )
    if len(train_loader) == 0:
        raise SystemExit(f"train/ has {len(train)} images; use a --batch-size of at most that")
    return train_loader, val_loader, train.classes


@torch.no_grad()
def accuracy(model, loader):
    model.eval()
    correct = total = 0
    for batch in loader:
        correct += (model(batch["image"]).argmax(1) == batch["label"]).sum().item()
        total += len(batch["label"])
    model.train()
    return correct / total


def save_checkpoint(path, parts, step):
    # Renamed into place, so that a stop while saving leaves the previous checkpoint whole.
    partial = path.with_name(f"{path.name}.partial")
    torch.save({"step": step, **{name: part.state_dict() for name, part in parts.items()}}, partial)
    partial.replace(path)


def load_checkpoint(path, parts):
    """Return the number of steps that are done."""
    if not path.exists():
        return 0
    checkpoint = torch.load(path, map_location="cpu", weights_only=True)
    for name, part in parts.items():
        part.load_state_dict(checkpoint[name])
    print(f"Resuming from {path} after step {checkpoint['step']}")
    return checkpoint["step"]


def train(args):
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    train_loader, val_loader, classes = make_loaders(args, device)
    steps_per_epoch = len(train_loader)

    torch.manual_seed(0)
    # Batches come in channels-last memory, which is also the faster layout for convolutions.
    model = resnet18(num_classes=len(classes)).to(device, memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.epochs * steps_per_epoch)
    # The loader is saved like the rest: its state is a position, and takes a few hundred bytes.
    parts = {"model": model, "optimizer": optimizer, "schedule": schedule, "loader": train_loader}
    step = load_checkpoint(args.checkpoint, parts)

    with train_loader, val_loader:
        for epoch in range(step // steps_per_epoch, args.epochs):
            bar = tqdm(train_loader, f"epoch {epoch + 1}", initial=step % steps_per_epoch)
            for batch in bar:
                loss = nn.functional.cross_entropy(model(batch["image"]), batch["label"])
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                schedule.step()
                step += 1
                bar.set_postfix(loss=f"{loss.item():.3f}", refresh=False)
                if step % args.save_every == 0:
                    save_checkpoint(args.checkpoint, parts, step)
            save_checkpoint(args.checkpoint, parts, step)
            print(f"epoch {epoch + 1}: validation accuracy {accuracy(model, val_loader):.1%}")


def parse_arguments(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, help="a folder that holds train/ and val/")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--size", type=int, default=224, help="side of the crops, in pixels")
    parser.add_argument("--workers", type=int, default=min(os.cpu_count() or 1, 8))
    parser.add_argument("--checkpoint", type=Path, default=Path("checkpoint.pt"))
    parser.add_argument("--save-every", type=int, default=100, metavar="STEPS")
    return parser.parse_args(argv)


if __name__ == "__main__":
    train(parse_arguments())
