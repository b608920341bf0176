"""The `images` job from WebDataset shards on the local disk, beside the same from the folder."""

import io
import random
import tarfile
from dataclasses import replace
from pathlib import Path

from benchmarks import photos
from benchmarks.jobs import images
from benchmarks.jobs.images import BATCH, SIZE, TORCHCODEC, in_epochs

SHARDS = 16
NAMES = f"photos-{{00..{SHARDS - 1}}}.tar"
#: Our default for a stream, and the size that webdataset's manual uses.
BUFFER = 1000
OURS = ("torch", "spdl_nodes.vision")

job = replace(images.job, title=f"{images.job.title}, from {SHARDS} WebDataset shards", loaders={})
job.loader("spdl_nodes-folder", imports=OURS)(images.ours)


def tars(root, folder):
    samples = photos.list_photos(root)
    random.Random(0).shuffle(samples)
    for shard in range(SHARDS):
        with tarfile.open(folder / f"photos-{shard:02}.tar", "w") as tar:
            for path, label in samples[shard::SHARDS]:
                for extension, data in (("cls", b"%d" % label), ("jpg", Path(path).read_bytes())):
                    member = tarfile.TarInfo(f"{Path(path).stem}.{extension}")
                    member.size = len(data)
                    tar.addfile(member, io.BytesIO(data))


def ours(place, workers, **options):
    import spdl_nodes as sn

    shards = sn.read_webdataset(f"{place}/{NAMES}", **options)
    return images.augmented(shards, workers, image="jpg", label="cls")


job.loader("spdl_nodes", imports=OURS, convert=tars)(ours)


@job.loader("spdl_nodes-streamed", imports=OURS, convert=tars)
def ours_streamed(folder, workers):
    return ours(folder, workers, indexed=False)


def webdataset(place, workers, decode):
    import torch
    import webdataset as wds
    from torchvision.transforms import v2

    crop, flip = v2.RandomResizedCrop(SIZE), v2.RandomHorizontalFlip()
    # Its manual's set-up for speed: one endless pass, and batches made in the workers.
    dataset = wds.DataPipeline(
        wds.ResampledShards(f"{place}/{NAMES}"),
        wds.tarfile_to_samples(),
        wds.shuffle(BUFFER),
        wds.map(lambda sample: (flip(crop(decode(sample["jpg"]))), int(sample["cls"]))),
        wds.batched(BATCH, collation_fn=torch.utils.data.default_collate),
    )
    return in_epochs(
        torch.utils.data.DataLoader(dataset, None, num_workers=workers, in_order=False)
    )


@job.loader("webdataset-torchcodec", imports=(*TORCHCODEC, "webdataset"), convert=tars)
def webdataset_torchcodec(place, workers):
    """Faster than any decoder that the package brings itself."""
    from torchcodec.decoders import decode_jpeg

    return webdataset(place, workers, decode_jpeg)


@job.loader("webdataset-pillow", imports=(*TORCHCODEC, "PIL.Image", "webdataset"), convert=tars)
def webdataset_pillow(place, workers):
    return webdataset(place, workers, lambda data: images.decode_with_pillow(io.BytesIO(data)))
