"""A stock ImageFolder and the usual ImageNet transform, with only the DataLoader changed."""

from benchmarks import photos
from benchmarks.job import Job

SIZE = 224
BATCH = 64
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
STOCK = ("torch", "torchvision.datasets", "torchvision.transforms.v2")

job = Job(
    title="ImageFolder of 2,048 JPEGs -> RandomResizedCrop(224), flip, ToTensor, Normalize",
    items=photos.COUNT,
    make_data=photos.write_photos,
    count=lambda batch: len(batch[0]),
    describe=lambda batch: (
        f"{batch[0].dtype} {tuple(batch[0].shape)}, contiguous: {batch[0].is_contiguous()}, "
        f"{len(batch[1])} labels"
    ),
    expected=f"torch.float32 {(BATCH, 3, SIZE, SIZE)}, contiguous: True, {BATCH} labels",
)


def classic_transform():
    from torchvision import transforms as T

    crop, flip = T.RandomResizedCrop(SIZE), T.RandomHorizontalFlip()
    return T.Compose([crop, flip, T.ToTensor(), T.Normalize(MEAN, STD)])


def v2_transform():
    """The order that torchvision advises for speed: it resizes uint8 tensors."""
    import torch
    from torchvision.transforms import v2

    crop, flip = v2.RandomResizedCrop(SIZE), v2.RandomHorizontalFlip()
    to_float = v2.ToDtype(torch.float32, scale=True)
    return v2.Compose([v2.ToImage(), crop, flip, to_float, v2.Normalize(MEAN, STD)])


def epochs(loader_class, root, workers, transform, **options):
    from torchvision.datasets import ImageFolder

    dataset = ImageFolder(root, transform)
    return loader_class(
        dataset, BATCH, shuffle=True, num_workers=workers, persistent_workers=True, **options
    ).__iter__


def add_ours(name, make_transform, **options):
    @job.loader(name, imports=(*STOCK, "spdl_nodes.dataloader"))
    def build(root, workers):
        import spdl_nodes as sn

        return epochs(sn.DataLoader, root, workers, make_transform(), **options)


def add_torch(name, make_transform):
    @job.loader(name, imports=STOCK)
    def build(root, workers):
        from torch.utils.data import DataLoader

        return epochs(DataLoader, root, workers, make_transform())


add_ours("spdl_nodes", classic_transform)
add_ours("spdl_nodes-threads", classic_transform, worker_method="thread")
add_ours("spdl_nodes-v2", v2_transform)
add_torch("dataloader", classic_transform)
add_torch("dataloader-v2", v2_transform)
