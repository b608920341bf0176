"""Train R3D-18 on a folder of videos, such as Kinetics or UCF101.

    python examples/video_classifier.py DATA

DATA holds `train/` and `val/`, each with one sub-folder a class.
"""

import argparse
import os
from pathlib import Path

import torch
from torch import nn
from torchvision.models.video import r3d_18
from tqdm import tqdm

import spdl_nodes as sn
from spdl_nodes import media
from spdl_nodes import vision as V

#: Kinetics-400's.
NORMALIZE = V.Normalize(mean=(0.432, 0.395, 0.376), std=(0.228, 0.221, 0.217))


def make_loaders(args, device):
    train, val = sn.video_folder(args.data / "train"), sn.video_folder(args.data / "val")
    if train.classes != val.classes:
        raise SystemExit(f"train/ has the classes {train.classes}, but val/ has {val.classes}")
    if len(train) < args.batch_size:
        raise SystemExit(f"train/ has {len(train)} videos; use a --batch-size of at most that")
    # All frames of a clip get the same crop and flip.
    augment = [V.RandomResizedCrop(args.size, scale=(0.3, 1)), V.RandomHorizontalFlip()]
    centre = [V.Resize(args.size * 8 // 7), V.CenterCrop(args.size)]
    train_loader = (
        train.shuffle(seed=0)
        .batch(args.batch_size, drop_last=True)
        .fields(
            video=[media.RandomClip(args.frames, args.stride), *augment, NORMALIZE],
            workers=args.workers,
            on_error="skip",  # Collections from the web hold a few broken files.
        )
        .prefetch(2)
        .to_device(device)
    )
    val_loader = (
        val.batch(args.batch_size)
        .fields(
            video=[media.CenterClip(args.frames, args.stride), *centre, NORMALIZE],
            workers=args.workers,
            on_error="skip",
        )
        .prefetch(2)
        .to_device(device)
    )
    return train_loader, val_loader, train.classes


def predict(model, batch):
    # (N, T, C, H, W) to (N, C, T, H, W), which is then in channels-last memory with no copy.
    return model(batch["video"].transpose(1, 2))


@torch.no_grad()
def accuracy(model, loader):
    model.eval()
    correct = total = 0
    for batch in loader:
        correct += (predict(model, batch).argmax(1) == batch["label"]).sum().item()
        total += len(batch["label"])
    model.train()
    return correct / total


def main(argv=None):
    args = parse_arguments(argv)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    train_loader, val_loader, classes = make_loaders(args, device)

    torch.manual_seed(0)
    model = r3d_18(num_classes=len(classes)).to(device, memory_format=torch.channels_last_3d)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9, weight_decay=1e-4)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.epochs)

    with train_loader, val_loader:
        for epoch in range(1, args.epochs + 1):
            losses = []
            for batch in tqdm(train_loader, f"epoch {epoch}"):
                loss = nn.functional.cross_entropy(predict(model, batch), batch["label"])
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                losses.append(loss.detach())
            schedule.step()
            print(
                f"epoch {epoch}: loss {torch.stack(losses).mean():.3f}, "
                f"validation accuracy {accuracy(model, val_loader):.1%}"
            )


def parse_arguments(argv):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, help="a folder that holds train/ and val/")
    parser.add_argument("--epochs", type=int, default=45)
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--frames", type=int, default=16, help="frames in a clip")
    parser.add_argument("--stride", type=int, default=4, help="from one of them to the next")
    parser.add_argument("--size", type=int, default=112, help="side of the crops, in pixels")
    parser.add_argument("--workers", type=int, default=min(os.cpu_count() or 1, 16))
    return parser.parse_args(argv)


if __name__ == "__main__":
    main()
