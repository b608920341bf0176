"""Semantic segmentation: each mask goes through its image's random geometry.

    python examples/segmentation.py DATA --classes 21

DATA holds `images/` and `masks/`. The mask of `images/a.jpg` is `masks/a.png`, whose grey levels or
palette indices are class numbers, with 255 for pixels to ignore. A tenth of the images is held out
and scored at its own sizes.
"""

import argparse
from pathlib import Path

import torch
from torch import nn
from torchvision.models.segmentation import lraspp_mobilenet_v3_large

import spdl_nodes as sn
from spdl_nodes import vision as V

IGNORE = 255
NORMALIZE = V.Normalize(mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225))
# It replays the image's crop, flip and rotation by nearest neighbour, and leaves the colours out.
MASK = V.Mask(like="image", fill=IGNORE)


def make_loaders(args, device):
    def with_image(mask):
        name = Path(mask.path).relative_to(args.data.absolute() / "masks").with_suffix(".jpg")
        return {"image": sn.File(args.data / "images" / name), "mask": mask}

    samples = sn.list_files(args.data / "masks", "*.png").map(with_image)
    train, val = samples.split([0.9, 0.1])
    if len(train) < args.batch_size or len(val) == 0:
        raise SystemExit(
            f"{len(samples)} masks are too few for a --batch-size of {args.batch_size}"
        )
    augment = [
        V.RandomResizedCrop(args.size, scale=(0.25, 1.0)),
        V.RandomHorizontalFlip(),
        V.ColorJitter(0.3, 0.3, 0.3),
        V.RandomRotation(10, interpolation="bilinear"),
        NORMALIZE,
    ]
    train = (
        train.shuffle(seed=0)
        .batch(args.batch_size, drop_last=True)
        .fields(image=augment, mask=[MASK], workers=args.workers)
    )
    val = val.batch(8).fields(image=[NORMALIZE], mask=[MASK], stack=False, workers=args.workers)
    return train.prefetch(2).to_device(device), val.prefetch(2).to_device(device)


@torch.no_grad()
def mean_iou(model, val, classes, device):
    model.eval()
    confusion = torch.zeros(classes * classes, dtype=torch.int64, device=device)
    for batch in val:
        for image, mask in zip(batch["image"], batch["mask"], strict=True):
            guess = model(image[None])["out"][0].argmax(0)
            confusion += (mask * classes + guess)[mask != IGNORE].bincount(minlength=classes**2)
    model.train()
    confusion = confusion.view(classes, classes)
    union = confusion.sum(0) + confusion.sum(1) - confusion.diag()
    return (confusion.diag() / union).nanmean().item()


def main(argv=None):
    args = parse_arguments(argv)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    train, val = make_loaders(args, device)
    torch.manual_seed(0)
    model = lraspp_mobilenet_v3_large(num_classes=args.classes, weights_backbone=None)
    model.to(device, memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.learning_rate)
    with train, val:
        for epoch in range(args.epochs):
            for batch in train:
                logits = model(batch["image"])["out"]
                loss = nn.functional.cross_entropy(logits, batch["mask"], ignore_index=IGNORE)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
            print(f"epoch {epoch + 1}: mean IoU {mean_iou(model, val, args.classes, device):.3f}")


def parse_arguments(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, help="a folder that holds images/ and masks/")
    parser.add_argument("--classes", type=int, required=True)
    parser.add_argument("--epochs", type=int, default=30)
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--size", type=int, default=480, help="side of the crops, in pixels")
    parser.add_argument("--learning-rate", type=float, default=1e-3)
    parser.add_argument("--workers", type=int, default=8)
    return parser.parse_args(argv)


if __name__ == "__main__":
    main()
