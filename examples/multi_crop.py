"""DINO-style self-distillation: two global and eight local views from one decode of each image.

    python examples/multi_crop.py DATA

DATA holds JPEGs at any depth, and needs no labels. A student sees every view, and learns to agree
with what a slowly moving average of itself makes of the global ones.
"""

import argparse
import copy
from pathlib import Path

import torch
from torch import nn
from torchvision.models import get_model

import spdl_nodes as sn
from spdl_nodes import vision as V

GLOBAL_VIEWS = 2
OUTPUTS = 1024


def view(size, scale, blur, solarize=0.0):
    return [
        V.RandomResizedCrop(size, scale, interpolation="bicubic"),
        V.RandomHorizontalFlip(),
        V.RandomApply([V.ColorJitter(0.4, 0.4, 0.2, 0.1)], p=0.8),
        V.RandomGrayscale(p=0.2),
        V.RandomApply([V.GaussianBlur(9, sigma=(0.1, 2.0))], p=blur),
        V.RandomSolarize(128, p=solarize),
    ]


def make_loader(args, device):
    views = V.Views(
        view(args.global_size, (0.4, 1.0), blur=1.0),
        view(args.global_size, (0.4, 1.0), blur=0.1, solarize=0.2),
        *[view(args.local_size, (0.05, 0.4), blur=0.5)] * args.local_views,
    )
    normalize = V.Normalize(mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225))
    return (
        sn.list_files(args.data, "*.jp*g")
        .map(lambda file: {"image": file})
        .shuffle(seed=0)
        # What follows Views is done to each view. A damaged file is left out of a full batch.
        .fields(
            image=[views, V.ToDevice(device), normalize],
            batch_size=args.batch_size,
            drop_last=True,
            on_error="skip",
            workers=args.workers,
        )
        .prefetch(2)
    )


def embed(model, views):
    """Return `(views, N, OUTPUTS)`. Views of one size go through the model together."""
    groups = (views[:GLOBAL_VIEWS], views[GLOBAL_VIEWS:])
    outputs = [model(torch.cat(group)) for group in groups if group]
    return torch.cat(outputs).unflatten(0, (len(views), -1))


def distillation_loss(student, teacher):
    targets, guesses = (teacher / 0.04).softmax(-1), (student / 0.1).log_softmax(-1)
    pairs = [(t, s) for t in range(len(teacher)) for s in range(len(student)) if t != s]
    return -sum((targets[t] * guesses[s]).sum(-1).mean() for t, s in pairs) / len(pairs)


def main(argv=None):
    args = parse_arguments(argv)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    torch.manual_seed(0)
    student = nn.Sequential(get_model(args.model, num_classes=256), Prototypes(256))
    student.to(device, memory_format=torch.channels_last)
    teacher = copy.deepcopy(student).requires_grad_(False)
    centre = torch.zeros(OUTPUTS, device=device)
    optimizer = torch.optim.AdamW(student.parameters(), lr=5e-4, weight_decay=0.04)
    with make_loader(args, device) as loader:
        for epoch in range(args.epochs):
            losses = []
            for batch in loader:
                views = batch["image"]  # A list of (N, 3, H, W), one for each view.
                targets = embed(teacher, views[:GLOBAL_VIEWS])
                loss = distillation_loss(embed(student, views), targets - centre)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                with torch.no_grad():
                    centre.lerp_(targets.mean((0, 1)), 0.1)
                    for slow, fast in zip(teacher.parameters(), student.parameters(), strict=True):
                        slow.lerp_(fast, 0.004)
                losses.append(loss.detach())
            if not losses:
                raise SystemExit(f"there are fewer images than --batch-size {args.batch_size}")
            print(f"epoch {epoch + 1}: {len(losses)} steps, loss {sum(losses) / len(losses):.3f}")


class Prototypes(nn.Linear):
    """The cosine between a feature and each of `OUTPUTS` learnt directions."""

    def __init__(self, features):
        super().__init__(features, OUTPUTS, bias=False)

    def forward(self, features):
        return nn.functional.normalize(features) @ nn.functional.normalize(self.weight).T


def parse_arguments(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, help="a folder of JPEGs")
    parser.add_argument("--model", default="resnet50", help="a name from torchvision.models")
    parser.add_argument("--epochs", type=int, default=100)
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--global-size", type=int, default=224)
    parser.add_argument("--local-size", type=int, default=96)
    parser.add_argument("--local-views", type=int, default=8)
    parser.add_argument("--workers", type=int, default=8)
    return parser.parse_args(argv)


if __name__ == "__main__":
    main()
