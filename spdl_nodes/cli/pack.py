"""`spdl-nodes pack`: a folder of images, or WebDataset shards, to one `.beton`."""

import os
from functools import partial
from typing import Any

import spdl_nodes as sn
from spdl_nodes.cli.errors import CommandError
from spdl_nodes.io._image_formats import EXTENSIONS

_SHARDS = (".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz", ".tar.zst")
_Fields = dict[str, sn.beton.Field]


def run_pack(arguments: Any) -> None:
    output = arguments.output
    if output.lower().endswith(_SHARDS):
        raise CommandError(f"{output} is named like a shard; give the .beton to write last")
    if os.path.lexists(output) and not arguments.overwrite:
        raise CommandError(f"{output} exists; choose another name, or pass --overwrite")
    if arguments.mode == "smart" and arguments.smart_threshold is None:
        raise CommandError("--mode smart needs --smart-threshold")
    try:
        image = sn.beton.RGBImageField(
            arguments.mode, arguments.max_resolution, arguments.smart_threshold, arguments.quality
        )
        samples, fields = _samples(arguments.sources, image)
        count = sn.write_beton(
            output,
            samples.shuffle() if arguments.shuffle else samples,
            fields,
            workers="auto" if arguments.workers is None else arguments.workers,
            on_error="skip" if arguments.skip_bad else "raise",
            overwrite=arguments.overwrite,
        )
    except (OSError, ValueError, KeyError, sn.PipelineFailure) as error:
        message = error.args[0] if isinstance(error, KeyError) else str(error)
        raise CommandError("\n".join([message, *getattr(error, "__notes__", [])[:1]])) from error
    size = os.path.getsize(output) / 2**20
    print(f"Wrote {count:,} samples to {output}: {size:,.0f} MiB, with {', '.join(fields)}.")


def _samples(sources: list[str], image: sn.beton.Field) -> tuple[sn.Node[Any], _Fields]:
    if zipped := [each for each in sources if each.lower().endswith(".zip")]:
        raise CommandError(f"{zipped[0]} is a ZIP; unpack it, and name the folder")
    if len(sources) > 1 or not os.path.isdir(folder := sources[0]):
        return _from_shards(sources, image)
    names = sorted(name for name in os.listdir(folder) if not name.startswith("."))
    if shards := [sn.File(os.path.join(folder, n)) for n in names if n.lower().endswith(_SHARDS)]:
        return _from_shards(shards, image)
    loose = [name for name in names if os.path.splitext(name)[1].lower() in EXTENSIONS]
    try:
        classes = sn.image_folder(folder)
    except FileNotFoundError:
        if not loose:
            raise
        files = [{"image": sn.File(os.path.join(folder, name))} for name in loose]
        return sn.source(files), {"image": image}
    if loose:
        print(f"Leaving out {len(loose)} image(s) that are in no class's folder, like {loose[0]}.")
    return classes, {"image": image, "label": sn.beton.IntField()}


def _from_shards(paths: list[Any], image: sn.beton.Field) -> tuple[sn.Node[Any], _Fields]:
    """Only one member is taken for the image, as others may be masks that RGB would ruin."""
    with sn.read_webdataset(paths) as samples:
        if (first := next(iter(samples), None)) is None:
            raise CommandError("the shards hold no samples")
    kinds = {"image": image, "label": sn.beton.IntField(), "json": sn.beton.JSONField()}
    stored = {
        name: kinds[name] if name == "json" or name not in first else sn.beton.BytesField()
        for name in _renamed(None, first)
    }
    return sn.read_webdataset(paths).map(partial(_renamed, set(stored))), stored


def _renamed(known: set[str] | None, sample: dict[str, Any]) -> dict[str, Any]:
    images = sorted(name for name in sample if f".{name}" in EXTENSIONS)
    main = next((name for name in images if name in ("jpg", "jpeg")), images and images[0])
    usual = {
        old: new for old, new in ((main or None, "image"), ("cls", "label")) if new not in sample
    }
    renamed = {usual.get(name, name): value for name, value in sample.items() if name != "__key__"}
    if known is not None and (extra := renamed.keys() - known):
        raise ValueError(
            f"sample {sample['__key__']} has a member {min(extra)!r} that the first one lacks, and "
            "a .beton has the same fields for all; choose them with sn.write_beton"
        )
    return renamed
