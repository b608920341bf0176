"""A short seeded pass of mutated files. `make fuzz` is the long, coverage-guided one."""

import os
import random
import shlex
import struct
import subprocess
import warnings
from contextlib import suppress

import pytest
from format_samples import Pipe

from fuzz.build import FOLDER, compile_targets
from fuzz.seeds import SEEDS
from spdl_nodes import io

EDGES = [0, 1, 0x7F, 0x80, 0xFF, 0xFFFF, 2**31 - 1, 2**31, 2**32 - 1, 2**63, 2**64 - 1]
WORDS = [
    b"0",
    b"7777777",
    b"(",
    b")",
    b"[",
    b",",
    b"'",
    b"\\",
    b"/",
    b"../",
    b"O",
    b"x",
    b"L",
    b"2",
]


def mutants(parser, count):
    rng, seeds = random.Random(0), SEEDS[parser]()
    yield from seeds
    for _ in range(count - len(seeds)):
        data = bytearray(rng.choice(seeds))
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(data) + 1)
            edge = rng.choice(EDGES).to_bytes(8, "little")[: rng.choice([1, 2, 4, 8])]
            borrowed = rng.choice(seeds)[rng.randrange(100) :][: rng.randrange(40)]
            new = rng.choice([edge, edge, rng.randbytes(1), rng.choice(WORDS), borrowed])
            data[at : at + rng.choice([len(new)] * 7 + [0, 9, len(data)])] = new
        yield bytes(data)


def test_the_native_parsers_under_sanitizers(tmp_path):
    compiler = shlex.split(os.environ.get("CXX", "c++"))
    compile_targets(compiler, tmp_path / "replay", str(FOLDER / "replay.cpp"))
    for parser in SEEDS:
        count = {"tar": 400, "text": 1000}.get(parser, 3000)
        run = subprocess.run(
            tmp_path / "replay",
            input=b"".join(struct.pack("I", len(data)) + data for data in mutants(parser, count)),
            # The leak check needs ptrace, which containers often forbid.
            env=os.environ | {"FUZZ_PARSER": parser, "ASAN_OPTIONS": "detect_leaks=0"},
            capture_output=True,
        )
        assert run.stdout.split() == [b"%d" % count], f"{parser}: {run.stderr.decode()}"


def outcome(items):
    seen = []
    try:
        seen.extend(items)
    except io.FormatError:
        return seen, "refused"
    return seen, "read"


def read_records(iterate, data):
    """Read from memory and from a stream, which must agree."""
    result = outcome(iterate(data))
    assert outcome(iterate(Pipe(data, 300))) == result
    if result[1] == "refused":
        raise io.FormatError


def read_tfrecord(data):
    with suppress(io.FormatError):
        io.parse_example(data)
    read_records(io.iter_tfrecord, data)


PUBLIC_CALLS = {
    "tar": lambda data: read_records(io.iter_tar, data),
    "zip": lambda data: dict(io.load_npz(data)),
    "wav": lambda data: (io.parse_wav(data), io.load_wav(data)),
    "npy": io.load_npy,
    "tfrecord": read_tfrecord,
}


@pytest.mark.parametrize("parser", PUBLIC_CALLS)
def test_the_public_functions_raise_only_format_errors(parser):
    refused = 0
    for data in mutants(parser, 2000):
        try:
            with warnings.catch_warnings(action="ignore"):  # NumPy warns of old dtype names.
                PUBLIC_CALLS[parser](data)
        except io.FormatError:
            refused += 1
    assert 0 < refused < 2000
