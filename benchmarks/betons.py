"""FFCV's ImageNet input. All loaders read the very same `.beton`, which spdl_nodes writes."""

import tempfile
from dataclasses import replace
from functools import partial
from importlib import import_module
from pathlib import Path

from benchmarks import photos
from benchmarks.jobs import images
from benchmarks.jobs.images import BATCH, SIZE

NAME = "photos.beton"


def write(mode, folder):
    import spdl_nodes as sn

    fields = {"image": sn.beton.RGBImageField(mode), "label": sn.beton.IntField()}
    with tempfile.TemporaryDirectory() as root:
        photos.write_photos(Path(root))
        sn.write_beton(folder / NAME, sn.image_folder(root), fields, progress=False)


def graph(folder, workers):
    import spdl_nodes as sn

    return images.augmented(sn.read_beton(folder / NAME), workers)


def ffcv_script(package, folder, workers):
    """One script for both packages."""
    T, decoders = (import_module(f"{package}.{name}") for name in ("transforms", "fields.decoders"))
    loader = import_module(f"{package}.loader")
    crop = decoders.RandomResizedCropRGBImageDecoder((SIZE, SIZE))
    pipelines = {
        "image": [crop, T.RandomHorizontalFlip(), T.ToTensor(), T.ToTorchImage()],
        "label": [decoders.IntDecoder(), T.ToTensor(), T.Squeeze()],
    }
    order = loader.OrderOption.RANDOM
    return loader.Loader(
        str(folder / NAME), BATCH, workers, order=order, pipelines=pipelines
    ).__iter__


def beton_job(mode, what):
    title = f"A .beton of 2,048 {what} -> RandomResizedCrop(224) + flip -> uint8 batches of 64"
    job = replace(images.job, title=title, make_data=partial(write, mode), loaders={})
    job.loader("spdl_nodes", imports=("torch", "spdl_nodes.vision"))(graph)
    for package in ("spdl_nodes.ffcv", "ffcv"):
        job.loader(package, imports=("torch", package))(partial(ffcv_script, package))
    return job
