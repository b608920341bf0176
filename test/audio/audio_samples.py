"""Recordings for the tests, and the `ffmpeg` command as the reference."""

import subprocess

import numpy as np

RATE = 22_050
SECONDS = 5
#: By file name, the arguments that make it.
ENCODINGS = {
    "a.flac": "",
    "a.mp3": "",
    "plain.mp3": "-q:a 7 -write_xing 0",
    "a.m4a": "",
    "a.aac": "",
    "a.opus": "-compression_level 0 -ar 48000",
    "a.ogg": "-c:a libvorbis",
    "a.webm": "-compression_level 0 -ar 48000",
    "late.mka": "-c:a flac -output_ts_offset 3",
    "late.ts": "-c:a mp2",
    "adpcm.wav": "-c:a adpcm_ms",
    "a.aiff": "",
}


def ffmpeg(*arguments, input=None, program="ffmpeg"):
    words = [w for each in arguments for w in (each.split() if isinstance(each, str) else [each])]
    command = [program, "-v", "error", *map(str, words)]
    done = subprocess.run(command, input=input, capture_output=True, timeout=60)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout


def sound(seconds=SECONDS, rate=RATE, channels=2):
    """Chirps, noise and clicks, so that no two stretches are alike and codecs change block size."""
    time = np.arange(int(seconds * rate)) / rate
    pitch = 200 + 170 * np.arange(channels)[:, None]
    noise = np.random.default_rng(0).uniform(-1, 1, (channels, len(time)))
    loudness = 0.02 + 0.4 * (time % 0.37 < 0.004)
    return (0.3 * np.sin(2 * np.pi * (pitch + 60 * time) * time) + loudness * noise).astype("f4")
