"""The audio and parser code that other processors run gives the same bytes as x86-64's.

Images are in image/test_native_builds.py. The other native modules have one path only.
"""

import io
import os
import pickle
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import soundfile
from native_calls import record, replay

from spdl_nodes.io import _native_audio, _native_formats, iter_tfrecord, load_wav
from spdl_nodes.media import load_audio

FOLDER = Path(__file__).parent
FUNCTIONS = {
    "convert": _native_audio,
    "decode_flac": _native_audio,
    "wav_samples": _native_formats,
    "tfrecord_views": _native_formats,
}


def masked_crc(data):
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ 0x82F63B78 * (crc & 1)
    crc ^= 0xFFFFFFFF
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def read_many_kinds():
    rng = np.random.default_rng(0)
    for channels in 1, 2, 6:
        tones = np.sin(np.arange(5003)[:, None] * rng.uniform(0.01, 0.5, channels))
        sound = 0.6 * tones + rng.uniform(-0.01, 0.01, tones.shape)
        for kind in "FLAC PCM_16", "FLAC PCM_24", "WAV PCM_16", "WAV PCM_24", "WAV FLOAT":
            format, subtype = kind.split()
            soundfile.write(file := io.BytesIO(), sound, 44100, subtype, format=format)
            for rate, mixed in (None, None), (16000, 1), (48000, None), (44101, 1):
                load_audio(file.getvalue(), start=0.001, sample_rate=rate, channels=mixed)
        soundfile.write(file := io.BytesIO(), sound, 44100, "PCM_24", "BIG", "WAV")
        load_wav(file.getvalue())
    for size in 0, 7, 8, 1535, 1536, 5000:
        parts = struct.pack("<Q", size), rng.bytes(size)
        assert len(list(iter_tfrecord(b"".join(part + masked_crc(part) for part in parts)))) == 1


def test_audio_and_the_parsers_give_the_same_bytes(monkeypatch):
    calls = []
    for name, module in FUNCTIONS.items():
        record(monkeypatch, module, name, calls)
    read_many_kinds()
    monkeypatch.undo()
    assert {name for _, name, _ in calls} == FUNCTIONS.keys()
    portable = subprocess.run(
        [sys.executable, "-c", "import native_calls; native_calls.main()"],
        input=pickle.dumps(calls),
        cwd=FOLDER.parent,
        env=os.environ | {"SPDL_NODES_SIMD": "0", "PYTHONPATH": str(FOLDER)},
        stdout=subprocess.PIPE,
        check=True,
    )
    crc, *digests = portable.stdout.decode().split()
    assert crc == "portable" or os.uname().machine != "x86_64"
    assert digests == replay(calls)
