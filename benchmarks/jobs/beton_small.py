"""FFCV's CIFAR input, where the work for each sample is so small that overhead decides."""

from functools import partial
from importlib import import_module

from benchmarks.job import Job

COUNT, BATCH, FILL = 51_200, 512, (125, 122, 113)


def write(folder):
    import numpy as np

    import spdl_nodes as sn

    images = np.random.default_rng(0).integers(256, size=(COUNT, 32, 32, 3), dtype=np.uint8)
    samples = ((image, number % 10) for number, image in enumerate(images))
    sn.write_beton(folder / "small.beton", samples, progress=False)


job = Job(
    title="A .beton of raw 32x32 images -> flip + translate + cutout -> uint8 batches of 512",
    items=COUNT,
    make_data=write,
    count=lambda batch: len(batch[0]),
    describe=lambda batch: f"{batch[0].dtype} {tuple(batch[0].shape)}, {len(batch[1])} labels",
    expected=f"torch.uint8 {(BATCH, 3, 32, 32)}, {BATCH} labels",
)


def ffcv_script(package, folder, workers):
    T, decoders = (import_module(f"{package}.{name}") for name in ("transforms", "fields.decoders"))
    loader = import_module(f"{package}.loader")
    changes = [T.RandomHorizontalFlip(), T.RandomTranslate(2, FILL), T.Cutout(4, FILL)]
    pipelines = {
        "image": [decoders.SimpleRGBImageDecoder(), *changes, T.ToTensor(), T.ToTorchImage()],
        "label": [decoders.IntDecoder(), T.ToTensor(), T.Squeeze()],
    }
    path, order = str(folder / "small.beton"), loader.OrderOption.RANDOM
    return loader.Loader(path, BATCH, workers, order=order, pipelines=pipelines).__iter__


for name in ("spdl_nodes.ffcv", "ffcv"):
    job.loader(name, imports=("torch", name))(partial(ffcv_script, name))
