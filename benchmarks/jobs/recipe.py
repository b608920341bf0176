"""A modern ImageNet recipe. Every loader yields (images, labels), shuffled each epoch."""

from benchmarks import photos
from benchmarks.job import Job
from benchmarks.jobs.images import BATCH, SIZE, TORCHCODEC, torch_dataloader

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
PILLOW = ("torch", "PIL.Image", "torchvision.transforms.v2")

job = Job(
    title="2,048 JPEGs -> bicubic crop, flip, RandAugment, Normalize, erasing -> float32 batches",
    items=photos.COUNT,
    make_data=photos.write_photos,
    count=lambda batch: len(batch[0]),
    describe=lambda batch: f"{batch[0].dtype} {tuple(batch[0].shape)}, {len(batch[1])} labels",
    expected=f"torch.float32 {(BATCH, 3, SIZE, SIZE)}, {BATCH} labels",
)


def recipe(T, to_floats):
    """`T` is torchvision's v2 or `spdl_nodes.vision`."""
    return [
        T.RandomResizedCrop(SIZE, interpolation=3),  # Bicubic.
        T.RandomHorizontalFlip(),
        T.RandAugment(),
        *to_floats,
        T.RandomErasing(0.25, value="random", inplace=True),
    ]


def our_epochs(root, workers, operations, batch_size):
    import spdl_nodes as sn

    batches = sn.image_folder(root).shuffle(seed=0).shard().batch(batch_size)
    loader = batches.fields(image=operations, workers=workers).prefetch(2)
    return lambda: ((batch["image"], batch["label"]) for batch in loader)


@job.loader("spdl_nodes", imports=("torch", "spdl_nodes.vision"))
def ours(root, workers):
    from spdl_nodes import vision as V

    return our_epochs(root, workers, recipe(V, [V.Normalize(MEAN, STD)]), BATCH)


class Photos:
    def __init__(self, root, decode, transform):
        self.samples = photos.list_photos(root)
        self.decode, self.transform = decode, transform

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        path, label = self.samples[index]
        return self.transform(self.decode(path)), label


def open_image(path):
    from PIL import Image

    image = Image.open(path)
    return image if image.mode == "RGB" else image.convert("RGB")


def stock_to_floats(from_pil):
    import torch
    from torchvision.transforms import v2

    # Normalize does the scaling too, which saves a pass.
    normalize = v2.Normalize([255 * m for m in MEAN], [255 * s for s in STD], inplace=True)
    return [*([v2.PILToTensor()] if from_pil else []), v2.ToDtype(torch.float32), normalize]


def stock_recipe(from_pil):
    from torchvision.transforms import v2

    return v2.Compose(recipe(v2, stock_to_floats(from_pil)))


@job.loader(
    "spdl_nodes-drop-in", imports=(*PILLOW, "torchvision.datasets", "spdl_nodes.dataloader")
)
def drop_in(root, workers):
    from torchvision.datasets import ImageFolder

    import spdl_nodes as sn

    dataset = ImageFolder(root, stock_recipe(from_pil=True))
    options = {"shuffle": True, "num_workers": workers, "persistent_workers": True}
    return sn.DataLoader(dataset, BATCH, **options).__iter__


@job.loader("dataloader-pillow", imports=PILLOW)
def on_pil_images(root, workers):
    return torch_dataloader(Photos(root, open_image, stock_recipe(from_pil=True)), workers)


@job.loader("dataloader-torchcodec", imports=TORCHCODEC)
def on_tensors(root, workers):
    from torchcodec.decoders import decode_jpeg

    return torch_dataloader(Photos(root, decode_jpeg, stock_recipe(from_pil=False)), workers)
