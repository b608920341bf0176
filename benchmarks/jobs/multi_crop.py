"""DINO's two global and eight local views. Every loader yields (ten batches, labels)."""

import random
from functools import partial

from benchmarks import photos
from benchmarks.job import Job, epochs_of
from benchmarks.jobs.images import TORCHCODEC
from benchmarks.jobs.recipe import (
    MEAN,
    PILLOW,
    STD,
    Photos,
    open_image,
    our_epochs,
    stock_to_floats,
)

COUNT = 256
BATCH = 16
GLOBAL, LOCAL = 224, 96

job = Job(
    title="256 JPEGs -> 2 views of 224 and 8 of 96, with jitter, blur and Normalize -> float32",
    items=COUNT,
    make_data=partial(photos.write_photos, count=COUNT),
    count=lambda batch: len(batch[1]),
    describe=lambda batch: str([(str(view.dtype), *view.shape) for view in batch[0]]),
    expected=str([("torch.float32", BATCH, 3, side, side) for side in [GLOBAL] * 2 + [LOCAL] * 8]),
)


def views(T, blur, to_floats):
    """`T` is torchvision's v2 or `spdl_nodes.vision`."""

    def view(size, scale, *last):
        return [
            T.RandomResizedCrop(size, scale, interpolation=3),  # Bicubic.
            T.RandomHorizontalFlip(),
            T.RandomApply([T.ColorJitter(0.4, 0.4, 0.2, 0.1)], 0.8),
            T.RandomGrayscale(0.2),
            *last,
            *to_floats,
        ]

    return [
        view(GLOBAL, (0.4, 1), blur),
        view(GLOBAL, (0.4, 1), T.RandomApply([blur], 0.1), T.RandomSolarize(128, 0.2)),
        *[view(LOCAL, (0.05, 0.4), T.RandomApply([blur], 0.5))] * 8,
    ]


@job.loader("spdl_nodes", imports=("torch", "spdl_nodes.vision"))
def ours(root, workers):
    from spdl_nodes import vision as V

    lists = views(V, V.GaussianBlur(9), [V.Normalize(MEAN, STD)])
    return our_epochs(root, workers, [V.Views(*lists)], BATCH)


def endless_indices():
    while True:
        order = random.sample(range(COUNT), COUNT)
        yield from (order[start : start + BATCH] for start in range(0, COUNT, BATCH))


def stock_epochs(root, workers, decode, blur, from_pil):
    from torch.utils.data import DataLoader
    from torchvision.transforms import v2

    transforms = [v2.Compose(each) for each in views(v2, blur, stock_to_floats(from_pil))]
    dataset = Photos(root, decode, lambda image: [each(image) for each in transforms])
    options = {"batch_sampler": endless_indices(), "num_workers": workers, "in_order": False}
    return epochs_of(COUNT // BATCH, DataLoader(dataset, **options))


@job.loader("dataloader-pillow", imports=PILLOW)
def on_pil_images(root, workers):
    from PIL import ImageFilter

    def blur(image):  # As in DINO's own code. It is faster than torchvision's.
        return image.filter(ImageFilter.GaussianBlur(random.uniform(0.1, 2)))

    return stock_epochs(root, workers, open_image, blur, from_pil=True)


@job.loader("dataloader-torchcodec", imports=TORCHCODEC)
def on_tensors(root, workers):
    from torchcodec.decoders import decode_jpeg
    from torchvision.transforms import v2

    return stock_epochs(root, workers, decode_jpeg, v2.GaussianBlur(9), from_pil=False)
