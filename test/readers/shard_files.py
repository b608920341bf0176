"""Archives for the readers' tests, written by the standard library."""

import io
import tarfile

import pytest

both_ways = pytest.mark.parametrize("indexed", [True, False], ids=["indexed", "stream"])


def write_tar(path, members, mode="w"):
    with tarfile.open(path, mode) as tar:
        for name, data in members:
            member = tarfile.TarInfo(name)
            member.size = len(data)
            tar.addfile(member, io.BytesIO(data))
    return path


def sample(number, padding=0):
    return {
        "__key__": f"{number:05}",
        "cls": b"%d" % number,
        "bin": bytes([number % 256]) * padding,
    }


def members_of(samples):
    return [(f"{s['__key__']}.{name}", s[name]) for s in samples for name in s if name != "__key__"]


def write_shards(folder, sizes, mode="w", padding=0, first=0):
    """Write consecutive samples into shards of these sizes, and return their pattern."""
    folder.mkdir(exist_ok=True)
    for shard, size in enumerate(sizes):
        samples = [sample(number, padding) for number in range(first, first + size)]
        write_tar(folder / f"{shard:04}.tar", members_of(samples), mode)
        first += size
    return f"{folder}/{{0000..{len(sizes) - 1:04}}}.tar"


def ids(samples):
    return [int(each["cls"]) for each in samples]
