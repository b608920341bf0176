"""ImageNet-style training input. Every loader yields (images, labels), shuffled each epoch."""

import math
import random
from functools import partial

from benchmarks import photos
from benchmarks.job import Job, epochs_of

SIZE = 224
BATCH = 64
TORCHCODEC = ("torch", "torchcodec.decoders", "torchvision.transforms.v2")

job = Job(
    title="2,048 JPEGs -> RandomResizedCrop(224) + flip -> uint8 batches of 64",
    items=photos.COUNT,
    make_data=photos.write_photos,
    count=lambda batch: len(batch[0]),
    describe=lambda batch: f"{batch[0].dtype} {tuple(batch[0].shape)}, {len(batch[1])} labels",
    expected=f"torch.uint8 {(BATCH, 3, SIZE, SIZE)}, {BATCH} labels",
)


def augmented(source, workers, image="image", label="label"):
    """Our graph for this job, from any source."""
    from spdl_nodes import vision as V

    operations = {image: [V.RandomResizedCrop(SIZE), V.RandomHorizontalFlip()]}
    samples = source.shuffle(seed=0).shard()
    loader = samples.batch(BATCH).fields(**operations, workers=workers).prefetch(2)
    return lambda: ((batch[image], batch[label]) for batch in loader)


@job.loader("spdl_nodes", imports=("torch", "spdl_nodes.vision"))
def ours(root, workers):
    import spdl_nodes as sn

    return augmented(sn.image_folder(root), workers)


class Photos:
    """A map-style dataset that augments what `decode(path)` gives with torchvision."""

    def __init__(self, root, decode):
        from torchvision.transforms import v2

        self.samples = photos.list_photos(root)
        self.decode = decode
        self.crop, self.flip = v2.RandomResizedCrop(SIZE), v2.RandomHorizontalFlip()

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        path, label = self.samples[index]
        return self.flip(self.crop(self.decode(path))), label


def endless_indices():
    """Reshuffled batches with no end, so that a peer never drains or restarts between epochs."""
    while True:
        order = random.sample(range(photos.COUNT), photos.COUNT)
        yield from (order[start : start + BATCH] for start in range(0, len(order), BATCH))


in_epochs = partial(epochs_of, photos.COUNT // BATCH)


def decode_with_pillow(path):
    from PIL import Image
    from torchvision.transforms.v2.functional import pil_to_tensor

    image = Image.open(path)
    # torch resizes uint8 more than twice as fast as Pillow, so convert before the crop.
    return pil_to_tensor(image if image.mode == "RGB" else image.convert("RGB"))


def torch_dataloader(dataset, workers):
    from torch.utils.data import DataLoader

    # One endless pass keeps the workers alive, and is faster than persistent_workers=True.
    return in_epochs(
        DataLoader(dataset, batch_sampler=endless_indices(), num_workers=workers, in_order=False)
    )


@job.loader("dataloader-torchcodec", imports=TORCHCODEC)
def dataloader_torchcodec(root, workers):
    from torchcodec.decoders import decode_jpeg

    return torch_dataloader(Photos(root, decode_jpeg), workers)


@job.loader("dataloader-pillow", imports=("torch", "PIL.Image", "torchvision.transforms.v2"))
def dataloader_pillow(root, workers):
    return torch_dataloader(Photos(root, decode_with_pillow), workers)


def torchcodec_batch_reader(root):
    """For thread pools. A whole batch a task spares them their cost for each task."""
    import torch
    from torchcodec.decoders import decode_jpeg

    torch.set_num_threads(1)  # As in DataLoader's workers: the pool is the parallelism.
    dataset = Photos(root, decode_jpeg)
    return lambda indices: torch.utils.data.default_collate([dataset[i] for i in indices])


@job.loader("torchdata-nodes", imports=(*TORCHCODEC, "torchdata.nodes"))
def torchdata_nodes(root, workers):
    import torchdata.nodes as tn

    read = torchcodec_batch_reader(root)
    source = tn.IterableWrapper(endless_indices())
    return in_epochs(tn.ParallelMapper(source, read, workers, in_order=False, method="thread"))


def spdl_pipeline(read_batch, workers):
    from spdl.pipeline import PipelineBuilder

    pipeline = (
        PipelineBuilder()
        .add_source(endless_indices())
        .pipe(read_batch, concurrency=workers)
        .add_sink(2)
        .build(num_threads=workers)
    )
    pipeline.start()
    return in_epochs(pipeline)


@job.loader("spdl-torchcodec", imports=(*TORCHCODEC, "spdl.pipeline"))
def spdl_torchcodec(root, workers):
    return spdl_pipeline(torchcodec_batch_reader(root), workers)


def random_crop_filter():
    """RandomResizedCrop's box, as an FFmpeg filter, which alone knows the image's size."""
    area = random.uniform(0.08, 1)
    ratio = math.exp(random.uniform(math.log(3 / 4), math.log(4 / 3)))
    size = f"w='min(iw,sqrt(iw*ih*{area * ratio}))':h='min(ih,sqrt(iw*ih*{area / ratio}))'"
    return f"crop={size}:x=(iw-ow)*{random.random()}:y=(ih-oh)*{random.random()}"


@job.loader("spdl-io", imports=("torch", "spdl.pipeline", "spdl.io"))
def spdl_io(root, workers):
    """SPDL with its own decoder: slower than with torchcodec, but leaner."""
    import spdl.io
    import torch

    samples = photos.list_photos(root)
    no_probing = spdl.io.demux_config(format="image2")

    def decode(path):
        flip = "hflip," if random.random() < 0.5 else ""
        filters = f"{random_crop_filter()},{flip}scale={SIZE}:{SIZE}:flags=bilinear,format=rgb24"
        packets = spdl.io.demux_image(path, demux_config=no_probing)
        return spdl.io.decode_packets(packets, filter_desc=filters)

    def read_batch(indices):
        paths, labels = zip(*(samples[index] for index in indices), strict=True)
        images = spdl.io.to_torch(spdl.io.convert_frames([decode(path) for path in paths]))
        return images.permute(0, 3, 1, 2), torch.tensor(labels)

    return spdl_pipeline(read_batch, workers)


@job.loader("dali-cpu", imports=("torch", "nvidia.dali"))
def dali(root, workers):
    import torch
    from nvidia.dali import fn, pipeline_def

    @pipeline_def(batch_size=BATCH, num_threads=workers, device_id=None, seed=0)
    def graph():
        files, labels = fn.readers.file(file_root=str(root), shuffle_after_epoch=True)
        images = fn.decoders.image_random_crop(
            files, random_area=(0.08, 1), random_aspect_ratio=(3 / 4, 4 / 3), use_fast_idct=True
        )
        # Without antialiasing DALI does less than the others, and is at its fastest.
        size, flip = (SIZE, SIZE), fn.random.coin_flip()
        images = fn.resize_crop_mirror(images, size=size, crop=size, mirror=flip, antialias=False)
        return images, labels

    def batches(pipeline):
        while True:
            images, labels = (torch.from_dlpack(output.as_tensor()) for output in pipeline.run())
            yield images.permute(0, 3, 1, 2), labels

    return in_epochs(batches(graph()))


def beton(root, folder):
    from ffcv.fields import IntField, RGBImageField
    from ffcv.writer import DatasetWriter
    from torchvision.datasets import ImageFolder

    # FFCV encodes again. At the photos' own quality it has as many bytes to decode as the others.
    image = RGBImageField(write_mode="jpg", jpeg_quality=photos.QUALITY)
    writer = DatasetWriter(str(folder / "photos.beton"), {"image": image, "label": IntField()})
    writer.from_indexed_dataset(ImageFolder(root))


@job.loader("ffcv", imports=("torch", "ffcv"), convert=beton)
def ffcv(folder, workers):
    from ffcv import Loader
    from ffcv import transforms as T
    from ffcv.fields.decoders import IntDecoder, RandomResizedCropRGBImageDecoder
    from ffcv.loader import OrderOption

    crop = RandomResizedCropRGBImageDecoder((SIZE, SIZE))
    pipelines = {
        "image": [crop, T.RandomHorizontalFlip(), T.ToTensor(), T.ToTorchImage()],
        "label": [IntDecoder(), T.ToTensor(), T.Squeeze()],
    }
    path = str(folder / "photos.beton")
    return Loader(path, BATCH, workers, order=OrderOption.RANDOM, pipelines=pipelines).__iter__
