"""A fused stock dataset gives torchvision's samples, draws and errors."""

import copy
import functools
import random
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from graphs import run_script
from image_samples import encode, noise, patch_frame, photo, png
from PIL import Image, ImageFile, ImageOps
from torch.utils.data import Subset, default_collate, default_convert
from torch.utils.data._utils.collate import default_collate_fn_map
from torchvision import datasets, tv_tensors
from torchvision import transforms as v1
from torchvision.transforms import InterpolationMode, v2

from spdl_nodes.engine.seeded import seeded
from spdl_nodes.io import _native_image
from spdl_nodes.vision._stock import fuse
from spdl_nodes.vision._stock import geometry as stock_geometry
from spdl_nodes.vision._stock import trials as stock_trials

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
SAMPLINGS = ("NEAREST", "BILINEAR", "BICUBIC")
both_versions = pytest.mark.parametrize("T", [v1, v2], ids=["v1", "v2"])
pytestmark = pytest.mark.filterwarnings("ignore:The transform `ToTensor", "ignore:Anti-alias")


def turned():
    exif = Image.Exif()
    exif[0x0112] = 6
    return exif


def write_folder(root, files):
    for number, data in enumerate(files):
        path = root / f"class{number * 2 // len(files)}" / f"{number:04}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
    return root


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    files = [
        encode(photo(61, 47, grain=40)),
        encode(noise(40, 90), subsampling=0, quality=95),
        encode(noise(32, 32), progressive=True),
        encode(noise(24, 50, "L")),
        encode(noise(57, 24), exif=turned()),
        encode(noise(45, 41, "CMYK")),
        encode(noise(38, 52, "RGBA"), "PNG"),
        encode(noise(130, 5)),
        encode(noise(1, 1)),
    ]
    return write_folder(tmp_path_factory.mktemp("folder"), files)


def training(T):
    crop, flip = T.RandomResizedCrop(24), T.RandomHorizontalFlip()
    return T.Compose([crop, flip, T.ToTensor(), T.Normalize(MEAN, STD)])


def comparable(value, strides=True):
    if isinstance(value, torch.Tensor):
        data = value.contiguous().view(-1).view(torch.uint8).numpy().tobytes()
        return type(value), value.dtype, value.shape, strides and value.is_contiguous(), data
    if isinstance(value, Image.Image):
        return type(value), value.mode, value.size, value.info, value.tobytes()
    if isinstance(value, list | tuple):
        return type(value), [comparable(item, strides) for item in value]
    return type(value), value


def outcome(function, argument, seed=0, strides=True):
    """The result or the error, and the state in which torch's generator is left."""
    torch.default_generator.manual_seed(seed)
    try:
        result = comparable(function(argument), strides)
    except Exception as error:
        result = type(error), str(error)
    return result, torch.rand(2).tolist()


def assert_matches(dataset, collate_fn=default_collate, seed=0, fusion=None, strides=True):
    fusion = fusion or fuse(dataset, collate_fn, batched=True)
    assert fusion.fetch, fusion.description
    for index in range(len(dataset)):
        ours, theirs = (
            outcome(load, index, seed + index, strides)
            for load in (fusion.sample, dataset.__getitem__)
        )
        assert ours == theirs, (index, fusion.description)
    indices = range(min(len(dataset), 7))
    expected = outcome(lambda _: collate_fn([dataset[i] for i in indices]), None, seed)
    assert outcome(fusion.fetch, list(indices), seed) == expected
    return fusion.description


def random_geometry(T, rng, on_tensor=False):
    side = functools.partial(rng.randint, 1, 60)
    size = rng.choice([side(), [side()], (side(), side())])
    modes = [InterpolationMode.BILINEAR, InterpolationMode.BICUBIC, 2, 3]
    if not on_tensor:
        modes += [*InterpolationMode, 0, 1]
    interpolation = rng.choice(modes)
    antialias = on_tensor or rng.choice([True, True, None, False])
    match rng.randrange(7):
        case 0:
            return T.Resize(size, interpolation, antialias=antialias)
        case 1:
            short = side()
            size = None if T is v2 and rng.random() < 0.4 else short
            return T.Resize(size, interpolation, max_size=short + side())
        case 2:
            return T.CenterCrop(size)
        case 3:
            return T.RandomCrop(
                rng.choice([size, 24, 32]),
                padding=rng.choice([None, 0, 4, [3], (2, 5), [1, 2, 3, 4]]),
                pad_if_needed=rng.random() < 0.6,
                fill=rng.choice([0, 200, 7.9, (1, 2, 3), [9]]),
                padding_mode=rng.choice(
                    ["constant", "edge", "reflect", "symmetric"][: 2 if on_tensor else 4]
                ),
            )
        case 4 | 5:
            scale = rng.choice([(0.08, 1.0), (0.9, 1), (1, 1), (1.5, 2.0), (0, 0.01)])
            ratio = rng.choice([(3 / 4, 4 / 3), (1, 1), (0.2, 0.3), [2, 5]])
            return T.RandomResizedCrop(size, scale, ratio, interpolation, antialias)
    return rng.choice([T.RandomHorizontalFlip, T.RandomVerticalFlip])(rng.choice([0, 0.3, 0.5, 1]))


@both_versions
def test_random_chains_on_pil_images(root, T):
    for seed in range(50):
        rng = random.Random(seed)
        chain = [random_geometry(T, rng) for _ in range(rng.randint(1, 3))]
        chain += rng.choice([[], [T.ToTensor()], [T.PILToTensor()]])
        description = assert_matches(datasets.ImageFolder(root, T.Compose(chain)), seed=seed)
        assert "run as they are" not in description


@pytest.mark.skipif(
    torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"),
    reason="torchvision may resize bytes in floating point here",
)
def test_random_chains_on_v2_tensors(root):
    for seed in range(40):
        rng = random.Random(seed)
        chain = [
            rng.choice([v2.ToImage(), v2.PILToTensor()]),
            *(random_geometry(v2, rng, on_tensor=True) for _ in range(rng.randint(1, 3))),
            v2.ToDtype(torch.float32, scale=True),
            v2.Normalize(MEAN, STD),
        ]
        dataset = datasets.ImageFolder(root, v2.Compose(chain))
        assert "run as they are" not in assert_matches(dataset, seed=seed, strides=False)


def random_augmentation(T, rng, nested=False, number=None):
    sampling = {
        "interpolation": rng.choice([InterpolationMode[name] for name in SAMPLINGS]),
        "fill": rng.choice([0, 128, (1, 2, 3)]),
    }
    center, p = rng.choice([None, (3, 4)]), rng.choice([0.3, 0.9, 1])
    makers = [
        lambda: T.ColorJitter(*(rng.choice([0, 0.1, 0.4]) for _ in range(4))),
        lambda: T.Grayscale(3),
        lambda: T.Pad(rng.choice([2, (1, 2, 3, 30)]), 9, rng.choice(["constant", "reflect"])),
        lambda: T.RandAugment(rng.randint(1, 3), rng.randrange(31), **sampling),
        lambda: T.RandomAdjustSharpness(2.5, p),
        lambda: T.RandomAffine(20, (0.1, 0.3), (0.5, 2), (-9, 9, 0, 20), center=center, **sampling),
        lambda: T.RandomAffine(0, rng.choice([None, (0.2, 0.2)]), shear=5, **sampling),
        lambda: T.RandomAutocontrast(p),
        lambda: T.RandomEqualize(p),
        lambda: T.RandomGrayscale(p),
        lambda: T.RandomInvert(p),
        lambda: T.RandomPosterize(3, p),
        lambda: T.RandomRotation(rng.choice([30, (90, 90)]), center=center, **sampling),
        lambda: T.RandomSolarize(99.5, p),
        lambda: T.TrivialAugmentWide(**sampling),
    ]
    if number is not None:
        return makers[number]()
    if not nested and rng.random() < 0.4:
        inner = [random_augmentation(T, rng, True), random_geometry(T, rng)]
        return T.RandomApply([T.RandomApply(inner), random_augmentation(T, rng, True)], p)
    return rng.choice(makers)()


@both_versions
def test_random_augmentations_on_pil_images(root, T):
    for seed in range(15):
        rng = random.Random(seed)
        chain = [random_augmentation(T, rng, number=seed), random_augmentation(T, rng)]
        chain.insert(rng.randrange(3), random_geometry(T, rng))
        erasing = T.RandomErasing(value=rng.choice([0, "random", (1, 2, 3)]))
        chain += rng.choice([[], [T.ToTensor(), T.Normalize(MEAN, STD), erasing]])
        description = assert_matches(datasets.ImageFolder(root, T.Compose(chain)), seed=seed)
        assert "run as they are" not in description


def test_augmentations_on_byte_tensors(root):
    levels = [v2.RandomEqualize(), v2.RandomSolarize(90), v2.RandomPosterize(5), v2.RandomInvert()]
    ends = [v2.Pad(2), v2.CenterCrop(30), v2.RandomErasing(value=7), v2.ToPureTensor()]
    dataset = datasets.ImageFolder(root, v2.Compose([v2.ToImage(), *levels, *ends]))
    for seed in range(0, 40, 10):
        assert "run as they are" not in assert_matches(dataset, seed=seed, strides=False)


@both_versions
def test_a_blur_is_within_a_level_and_makes_the_same_draws(root, T):
    blur = T.RandomApply([T.GaussianBlur((5, 11))], 0.8)
    dataset = datasets.ImageFolder(root, T.Compose([blur, T.RandomVerticalFlip(), T.PILToTensor()]))
    fusion = fuse(dataset, default_collate, True)
    assert "run as they are" not in fusion.description
    for index in range(7):
        ours, theirs = (
            seeded(lambda i, load=load: (load(i)[0].int(), torch.rand(1)))(
                index, np.random.default_rng(index)
            )
            for load in (fusion.sample, dataset.__getitem__)
        )
        assert (ours[0] - theirs[0]).abs().max() <= 1 and ours[1] == theirs[1]
    assert outcome(fusion.sample, 8) == outcome(dataset.__getitem__, 8)  # Too small to reflect.


def test_changes_to_augmentations_take_effect(root, monkeypatch):
    jitter, policy = v2.ColorJitter(0.3), v2.RandAugment()
    apply = v2.RandomApply([jitter], 1)
    chain = [v2.Resize((20, 20)), apply, policy, v2.PILToTensor()]
    dataset = datasets.ImageFolder(root, v2.Compose(chain))
    fusion, moves = fuse(dataset, default_collate, True), dict(policy._AUGMENTATION_SPACE)
    monkeypatch.setattr(v2.RandAugment, "_AUGMENTATION_SPACE", moves)
    for change in (
        lambda: setattr(jitter, "hue", (0.1, 0.2)),
        lambda: apply.transforms.append(v2.RandomInvert()),
        lambda: setattr(policy, "magnitude", 25),
        lambda: moves.pop("ShearX"),
        lambda: moves.update(Invert=moves["Equalize"]),
    ):
        change()
        assert_matches(dataset, fusion=fusion)


@both_versions
def test_boxes_are_equal_where_the_last_bit_of_a_draw_counts(T):
    crop = T.RandomResizedCrop((4, 4))
    planner = stock_geometry.random_resized_crop(crop, stock_geometry.Form.PIL)
    image = torch.empty(()).expand(3, 900_000, 1_000_000)

    def ours():
        plan = Mock(height=900_000, width=1_000_000)
        assert planner(plan, stock_geometry.Draws())
        return plan.crop.call_args.args

    def theirs():
        if T is v1:
            return crop.get_params(image, crop.scale, crop.ratio)
        return tuple(crop.make_params([image]).values())

    def boxes(draw):
        return [draw() for _ in range(200)]

    assert outcome(boxes, ours) == outcome(boxes, theirs)


TAILS = {
    "v1": lambda: [v1.ToTensor(), v1.Normalize(MEAN, STD, inplace=True)],
    "one mean": lambda: [v1.ToTensor(), v1.Normalize(0.5, [0.25])],
    "tensor mean": lambda: [v1.ToTensor(), v1.Normalize(torch.tensor(MEAN).view(3, 1, 1), STD)],
    "twice": lambda: [v1.ToTensor(), v1.Normalize(MEAN, STD), v1.Normalize(STD, MEAN)],
    "half": lambda: [v1.PILToTensor(), v1.ConvertImageDtype(torch.half), v1.Normalize(MEAN, STD)],
    "double": lambda: [v2.PILToTensor(), v2.ConvertImageDtype(torch.float64)],
    "bytes": lambda: [v2.ToImage()],
    "v2": lambda: [v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)],
    "bfloat16": lambda: [v2.ToImage(), v2.ToDtype(torch.bfloat16, True), v2.ToPureTensor()],
    "unscaled": lambda: [v2.ToImage(), v2.ToDtype({tv_tensors.Image: torch.int32})],
    "flip last": lambda: [v1.ToTensor(), v1.Normalize(MEAN, STD), v1.RandomHorizontalFlip()],
    "nested": lambda: [v2.Compose([v1.ToTensor()]), torch.nn.Sequential(v1.Normalize(MEAN, STD))],
}


@pytest.mark.parametrize("tail", TAILS)
def test_conversions_fuse_whole(root, tail):
    dataset = datasets.ImageFolder(root, v1.Compose([v1.Resize((20, 28)), *TAILS[tail]()]))
    assert "run as they are" not in assert_matches(dataset)


def test_crops_after_normalising_pad_with_zeros(root):
    chain = [v1.ToTensor(), v1.Normalize(MEAN, STD), v1.CenterCrop(36), v1.RandomCrop(30)]
    dataset = datasets.ImageFolder(root, v1.Compose(chain))
    assert "run as they are" not in assert_matches(dataset, strides=False)


def test_the_default_dtype_is_followed(root):
    dataset = datasets.ImageFolder(root, training(v1))
    fusion = fuse(dataset, default_collate, True)
    torch.set_default_dtype(torch.float64)
    try:
        assert_matches(dataset, fusion=fusion)
    finally:
        torch.set_default_dtype(torch.float32)


RESTS = {
    "RandomPerspective": lambda: [v1.RandomPerspective(), v1.RandomCrop(16), v1.ToTensor()],
    "ColorJitter": lambda: [v2.ToImage(), v2.ColorJitter(0.4, 0.4)],
    "RandomRotation": lambda: [v1.RandomRotation(30, expand=True), v1.CenterCrop(9), v1.ToTensor()],
    "RandomApply": lambda: [v1.RandomApply([v1.RandomInvert(), ImageOps.mirror]), v1.ToTensor()],
    "GaussianBlur": lambda: [v1.GaussianBlur(3), v1.RandomSolarize(128), v1.ToTensor()],
    "RandomVerticalFlip": lambda: [v1.ToTensor(), v1.RandomErasing(1), v1.RandomVerticalFlip()],
    "exif_transpose": lambda: [ImageOps.exif_transpose, v1.CenterCrop(20), v1.ToTensor()],
    "SanitizeBoundingBoxes": lambda: [v2.ToImage(), v2.SanitizeBoundingBoxes()],
    "Resize": lambda: [v1.ToTensor(), v1.Resize(9)],
    "RandomCrop": lambda: [v1.RandomCrop(8, padding=-2)],
    "CenterCrop": lambda: [v2.ToImage(), v1.CenterCrop(8)],
    "ToTensor": lambda: [v1.ToTensor(), v1.ToTensor()],
    "Normalize": lambda: [v1.ToTensor(), v1.Normalize(torch.ones(3, 20, 28).cumsum(2), STD)],
    "RandomResizedCrop": lambda: [v1.RandomResizedCrop(8, interpolation="bicubic")],
}


@pytest.mark.parametrize("first", RESTS)
def test_the_rest_runs_as_it_is(root, first):
    transform = v1.Compose([v1.RandomResizedCrop((20, 28)), *RESTS[first]()])
    dataset = datasets.ImageFolder(root, transform, lambda label: label + torch.rand(()))
    description = assert_matches(dataset)
    assert description.startswith("fused decoding, RandomResizedCrop")
    assert f"run as they are: {first}" in description


def test_datasets_and_collation(root):
    folder = datasets.ImageFolder(root, training(v2), lambda label: (label, torch.randn(2)))
    assert_matches(Subset(Subset(folder, torch.tensor([8, 1, 3, 5, 0])), [4, -2, 0]))
    assert_matches(folder, collate_fn=tuple)
    assert_matches(datasets.DatasetFolder(root, datasets.folder.pil_loader, ".jpg", training(v1)))
    folder.samples = [(root / path, label) for path, label in folder.samples[::-1]]
    assert_matches(folder)

    single = fuse(folder, default_convert, batched=False).fetch
    assert outcome(single, 2) == outcome(lambda index: default_convert(folder[index]), 2)
    assert outcome(single, 99) == outcome(folder.__getitem__, 99)
    assert outcome(fuse(folder, default_collate, True).fetch, []) == outcome(default_collate, [])


def test_images_whose_sizes_happen_to_agree_are_stacked(root):
    dataset = datasets.ImageFolder(root, v1.ToTensor())
    assert_matches(dataset)
    assert_matches(Subset(dataset, [2, 2, 2]))


def test_changes_to_default_collate_are_followed(root, monkeypatch):
    dataset = datasets.ImageFolder(root, v2.Compose([v2.Resize((8, 8)), v2.ToImage()]))
    with tv_tensors.set_return_type("TVTensor"):
        assert_matches(dataset)
    monkeypatch.setitem(default_collate_fn_map, torch.Tensor, lambda batch, **_: len(batch))
    assert_matches(dataset)


@both_versions
def test_changes_take_effect_at_the_next_fetch(root, T):
    dataset = datasets.ImageFolder(root, training(T))
    fusion = fuse(dataset, default_collate, True)
    operations = dataset.transform.transforms
    crop, flip, _, normalize = operations
    normalize.mean = list(MEAN)
    for change in (
        lambda: setattr(crop, "size", (12, 18)),
        lambda: setattr(crop, "ratio", (2.0, 3.0)),
        lambda: setattr(crop, "size", 16),
        lambda: setattr(flip, "p", 1.0),
        lambda: normalize.mean.reverse(),
        lambda: flip.register_forward_hook(lambda module, inputs, image: ImageOps.invert(image)),
        lambda: operations.insert(1, T.CenterCrop(10)),
        lambda: setattr(dataset, "loader", lambda path: noise(30, 30)),
        lambda: setattr(dataset, "transform", None),
    ):
        change()
        assert_matches(dataset, fusion=fusion)


def test_what_is_not_stock_is_left_alone(root, monkeypatch):
    class Folder(datasets.ImageFolder): ...

    class Part(Subset): ...

    class Resize(v1.Resize): ...

    def reason(transform=None, kind=datasets.ImageFolder, wrap=lambda dataset: dataset, **options):
        fusion = fuse(wrap(kind(root, transform, **options)), default_collate, True)
        assert fusion.fetch is None and fusion.sample is None
        return fusion.description

    resize = v1.Resize(8)
    assert "Folder is not torchvision's own" in reason(resize, kind=Folder)
    assert "Part is not" in reason(resize, wrap=lambda dataset: Part(dataset, [0]))
    assert "own loader" in reason(resize, loader=Image.open)
    assert "no transform" in reason()
    assert "subclassed" in reason(Resize(8))
    assert "Grayscale does not fuse" in reason(v1.Compose([v1.Grayscale(), resize]))
    patched = copy.copy(resize)
    patched.forward = ImageOps.invert
    assert "patched" in reason(patched)
    with torch.nn.modules.module.register_module_forward_pre_hook(lambda *_: None):
        assert "hooked" in reason(resize)
    with monkeypatch.context() as patch:
        patch.setattr("torchvision._image_backend", "accimage")
        assert "accimage" in reason(resize)

    for owner, name in [
        (v1.Resize, "forward"),
        (v1.Compose, "__call__"),
        (v1.functional, "resize"),
        (datasets.DatasetFolder, "__getitem__"),
        (datasets.folder, "pil_loader"),
        (Image, "open"),
    ]:
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, functools.wraps(getattr(owner, name))(lambda *_: None))
            description = reason(v1.Compose([resize]))
            assert "patched" in description or "replaced" in description


def test_an_operation_that_draws_otherwise_is_left_alone(root, monkeypatch):
    monkeypatch.setattr(stock_trials, "_tried", [])
    monkeypatch.setattr(stock_geometry.Draws, "below", lambda _, count: int(torch.rand(1) * count))
    dataset = datasets.ImageFolder(root, v2.Compose([v2.Resize(30), v2.RandomCrop(9)]))
    assert "RandomCrop does not fuse, as this torchvision" in assert_matches(dataset)


def test_fusing_draws_nothing_and_imports_nothing(root):
    state = torch.get_rng_state()
    assert fuse(datasets.ImageFolder(root, training(v1)), default_collate, True).fetch
    assert torch.equal(torch.get_rng_state(), state)
    output = run_script("""
        from spdl_nodes.vision._stock import fuse
        print(fuse([1], list, True).fetch, "torchvision" in sys.modules, "PIL" in sys.modules)
    """)
    assert output.split() == ["None", "False", "False"]


def test_threads_share_a_fusion(root):
    dataset = datasets.ImageFolder(root, training(v1))
    fused = seeded(fuse(dataset, default_collate, True).fetch)
    stock = seeded(lambda indices: default_collate([dataset[i] for i in indices]))

    def run(fetch, seed):
        return comparable(fetch(range(9), np.random.default_rng(seed)))

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(functools.partial(run, fused), range(16)))
    assert results == [run(stock, seed) for seed in range(16)]


@pytest.mark.skipif(_native_image.LIBJPEG_VERSION is None, reason="built without libjpeg-turbo")
def test_ordinary_jpegs_are_not_decoded_by_pillow(root, monkeypatch):
    fetch = fuse(datasets.ImageFolder(root, training(v1)), default_collate, True).fetch
    monkeypatch.delattr(ImageFile.ImageFile, "load")
    assert fetch([0, 1, 2, 3, 4, 7, 8])[0].shape == (7, 3, 24, 24)


def with_segment(jpeg, marker, body, at=2):
    segment = bytes([0xFF, marker]) + (len(body) + 2).to_bytes(2, "big") + body
    return jpeg[:at] + segment + jpeg[at:]


def odd_files():
    jpeg, progressive = encode(noise(70, 60)), encode(noise(70, 60), progressive=True)
    last_scan = progressive.rindex(b"\xff\xda")
    return [
        *(b"", b"not an image", jpeg[:100], jpeg[:1500], jpeg[:-2], progressive[:1500]),
        jpeg[:1500] + b"\xff\xd9",
        jpeg + b"trailing bytes",
        progressive[: progressive.index(b"\xff\xc4", 400)] + b"\xff\xd9",
        progressive[: last_scan + 7] + b"\x7f" + progressive[last_scan + 8 :],
        with_segment(jpeg, 0xE0, b"JFIF"),
        with_segment(jpeg, 0xE2, b"ICC_PROFILE\0"),
        with_segment(jpeg, 0xEE, b"Adobe"),
        with_segment(jpeg, 0xE1, b"Exif\0\0II*\0\xff\xff"),
        with_segment(jpeg, 0xC4, b"\x55", at=len(jpeg) - 2),
        jpeg[:2] + b"\xff\x01" + jpeg[2:],
        patch_frame(jpeg, kind=0xC9),
        patch_frame(jpeg, sampling=(3, 1)),
        patch_frame(jpeg, size=(0, 60)),
        patch_frame(jpeg, size=(60000, 60000)),
        encode(noise(30, 20), "MPO", save_all=True, append_images=[noise(9, 9)]),
        png(20, 20, 16, 0, [np.random.default_rng(row).bytes(40) for row in range(20)]),
        encode(noise(30, 20), "PNG")[:900],
        *(encode(noise(30, 20), format) for format in ("GIF", "BMP", "TIFF", "WEBP", "PCX")),
    ]


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
@pytest.mark.parametrize("allow_truncated", [False, True])
def test_odd_and_bad_files(tmp_path, monkeypatch, allow_truncated):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", allow_truncated)
    dataset = datasets.ImageFolder(write_folder(tmp_path, odd_files()), training(v1))
    dataset.samples += [(str(tmp_path / "missing.jpg"), 0), (str(tmp_path), 0), ("a\0b", 0)]
    assert_matches(dataset)


@pytest.mark.filterwarnings("ignore")
def test_randomly_damaged_jpegs(tmp_path, monkeypatch):
    rng = random.Random(0)
    kinds = [{}, {"progressive": True}, {"restart_marker_blocks": 2}, {"exif": turned()}]
    originals = [encode(photo(48, 40, grain=20), **options) for options in kinds]
    files = []
    for _ in range(600):
        data = bytearray(rng.choice(originals))
        for _ in range(rng.randint(1, 3)):
            data[rng.randrange(len(data))] = rng.choice([0xFF, 0, rng.randrange(256)])
        files.append(data)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 50_000)
    assert_matches(datasets.ImageFolder(write_folder(tmp_path, files), training(v1)))


def test_pillows_limit_on_pixels_holds(root, monkeypatch):
    dataset = datasets.ImageFolder(root, training(v1))
    fusion = fuse(dataset, default_collate, True)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1500)
    with pytest.warns(Image.DecompressionBombWarning):
        fusion.sample(0)
    with pytest.raises(Image.DecompressionBombError):
        fusion.sample(1)


def test_an_error_names_the_index_and_the_file(tmp_path):
    folder = datasets.ImageFolder(write_folder(tmp_path, [encode(noise(9, 9)), b""]), training(v1))
    with pytest.raises(Image.UnidentifiedImageError) as caught:
        fuse(Subset(folder, [0, 0, 1]), default_collate, True).fetch([0, 2])
    assert caught.value.__notes__ == [f"While loading index 2, the file {folder.imgs[1][0]!r}"]
