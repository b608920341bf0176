import io
import shutil
import struct
import subprocess

import numpy as np
import pytest
import soundfile
from format_samples import is_view_of, noise, write_with_hole

from fuzz.writers import chunk, rf64, riff, wav_format
from spdl_nodes.io import FormatError, load_wav, parse_wav
from spdl_nodes.io._buffers import map_file

SAMPLES = np.arange(-50, 50, dtype="<i2").reshape(-1, 1) * 300
DATA = chunk(b"data", SAMPLES.tobytes())
DTYPES = {
    "PCM_U8": "u1",
    "PCM_16": "i2",
    "PCM_24": "i4",
    "PCM_32": "i4",
    "FLOAT": "f4",
    "DOUBLE": "f8",
    "ULAW": "i2",
    "ALAW": "i2",
}
COPIED = {"PCM_24", "ULAW", "ALAW"}


def assert_equals_soundfile(file):
    expected, rate = soundfile.read(io.BytesIO(file), always_2d=True)
    samples, header = load_wav(file), parse_wav(file)
    scale = 1 if samples.dtype.kind == "f" else 2.0 ** (8 * samples.itemsize - 1)
    np.testing.assert_array_equal(samples / scale - (samples.dtype.kind == "u"), expected)
    assert (header.num_frames, header.num_channels) == expected.shape
    assert (header.sample_rate, header.dtype) == (rate, samples.dtype)


@pytest.mark.parametrize("subtype", DTYPES)
@pytest.mark.parametrize(
    ("container", "endian"), [("WAV", "FILE"), ("WAV", "BIG"), ("WAVEX", "FILE"), ("RF64", "FILE")]
)
def test_every_sample_type_equals_soundfile(subtype, container, endian):
    for frames, channels in (0, 1), (1, 1), (301, 1), (101, 2), (53, 7):
        signal = np.random.default_rng(frames).uniform(-1, 1, (frames, channels))
        soundfile.write(file := io.BytesIO(), signal, 22050, subtype, endian, container)
        file = file.getvalue()
        assert_equals_soundfile(file)
        samples = load_wav(file)
        assert samples.dtype.str[1:] == DTYPES[subtype]
        assert is_view_of(samples, file) == (frames > 0 and subtype not in COPIED)


@pytest.mark.parametrize(("tag", "encoding"), [(6, "alaw"), (7, "ulaw")])
def test_every_companded_code(tag, encoding):
    file = riff(wav_format(tag, bits=8), chunk(b"data", bytes(range(256))))
    assert_equals_soundfile(file)
    assert parse_wav(file).encoding == encoding


@pytest.mark.parametrize("bits", [17, 20, 24, 36, 45, 53])
@pytest.mark.parametrize(("order", "kind"), [("little", b"RIFF"), ("big", b"RIFX")])
def test_odd_widths_widen_to_the_top(bits, order, kind):
    width, sign = -(-bits // 8), "<" if order == "little" else ">"
    values = [-(2 ** (bits - 1)), 2 ** (bits - 1) - 1, -1, 0, 1] * 5
    data = b"".join((v << 8 * width - bits).to_bytes(width, order, signed=True) for v in values)
    file = riff(wav_format(bits=bits, order=sign), chunk(b"data", data, order=sign), kind=kind)
    wide = 32 if bits <= 32 else 64
    assert load_wav(file)[:, 0].tolist() == [value << wide - bits for value in values]
    assert parse_wav(file).bits_per_sample == bits


@pytest.mark.parametrize("bits", [5, 12, 28])
def test_odd_widths_that_fill_an_array_type_are_views(bits):
    file = riff(wav_format(bits=bits), chunk(b"data", noise(40)))
    assert_equals_soundfile(file)
    assert is_view_of(load_wav(file), file)


def with_frame_size(format_chunk, size):
    return format_chunk[:20] + struct.pack("<H", size) + format_chunk[22:]


FORMAT = wav_format()
REAL_FILES = {
    "an odd chunk": riff(FORMAT, chunk(b"note", b"abc"), DATA),
    "an odd chunk without its pad byte": riff(FORMAT, chunk(b"note", b"abc")[:-1], DATA),
    "an odd chunk padded with a space": riff(FORMAT, chunk(b"note", b"abc")[:-1], b" ", DATA),
    "empty chunks": riff(chunk(b"JUNK", b""), FORMAT, bytes(8), DATA),
    "tags after the data": riff(FORMAT, DATA, chunk(b"LIST", b"INFOtext")),
    "junk after the data": riff(FORMAT, DATA) + b"TAG" + bytes(125),
    "the format last": riff(DATA, FORMAT),
    "an ID3 tag first": b"ID3\4\0\0\0\0\1\2" + bytes(130) + riff(FORMAT, DATA),
    "an overstated RIFF size": riff(FORMAT, DATA, size=10**6),
    "a RIFF size of zero": riff(FORMAT, DATA, size=0),
    "no frame size": riff(with_frame_size(FORMAT, 0), DATA),
    "a frame size in bits": riff(with_frame_size(FORMAT, 16), DATA),
    "a tiny RF64": rf64(FORMAT, SAMPLES.tobytes()) + chunk(b"LIST", b"INFO"),
    "an RF64 from a pipe": rf64(FORMAT, SAMPLES.tobytes(), 0),
    **{
        f"a data size of {size:#x}": riff(
            FORMAT, chunk(b"data", SAMPLES.tobytes(), size), size=size
        )
        for size in (0, 0x7FFF0000, 0x7FFFF000, 0x7FFFFFFF, 0x80000000, 0xFFFFFFFF)
    },
    "half a frame from a pipe": riff(FORMAT, chunk(b"data", SAMPLES.tobytes(), 2**32 - 1), b"x"),
}


@pytest.mark.parametrize("name", REAL_FILES)
def test_files_as_they_are_really_written(name):
    samples = load_wav(REAL_FILES[name])
    np.testing.assert_array_equal(samples, SAMPLES, strict=True)
    assert is_view_of(samples, REAL_FILES[name])


def test_tags_after_no_data_are_not_samples():
    assert load_wav(riff(FORMAT, chunk(b"data", b""), chunk(b"LIST", b"INFOabc"))).shape == (0, 1)


def test_24_bits_in_four_bytes():
    values = np.array([[-(2**31)], [256], [2**31 - 256]] * 9, "<i4")
    file = riff(with_frame_size(wav_format(bits=24), 4), chunk(b"data", values.tobytes()))
    np.testing.assert_array_equal(load_wav(file), values, strict=True)


def test_unaligned_samples():
    values = np.linspace(-1, 1, 30).reshape(-1, 2)
    samples = load_wav(
        riff(wav_format(3, 2, 64), chunk(b"odd ", b"a"), chunk(b"data", bytes(values)))
    )
    assert not samples.flags.aligned
    np.testing.assert_array_equal(samples * 2, values * 2)


@pytest.mark.skipif(not shutil.which("ffmpeg"), reason="needs ffmpeg")
@pytest.mark.parametrize("options", ["-c:a pcm_s16le", "-c:a pcm_s24le -rf64 always"])
def test_what_ffmpeg_writes_to_a_pipe(options):
    command = f"ffmpeg -v error -f s16le -ar 8000 -ac 1 -i - {options} -f wav -".split()
    file = subprocess.run(command, input=SAMPLES.tobytes(), capture_output=True, check=True).stdout
    samples = load_wav(file)
    np.testing.assert_array_equal(samples >> 8 * samples.itemsize - 16, SAMPLES)


@pytest.mark.parametrize("header", ["rf64", "wrapped", "placeholder"])
def test_recordings_past_4_gib(tmp_path, header):
    size = 2**32 + 1000
    head = {
        "rf64": rf64(FORMAT, b"", size),
        "wrapped": riff(FORMAT, chunk(b"data", b"", 1000)),
        "placeholder": riff(FORMAT, chunk(b"data", b"", 0x7FFFF000)),
    }[header]
    write_with_hole(tmp_path / "long.wav", head, size - 2, b"\7\0")
    samples = load_wav(map_file(tmp_path / "long.wav"))
    assert (samples.shape, samples[-1, 0]) == ((size // 2, 1), 7)


def test_a_cut_anywhere_is_an_error_unless_allowed():
    file = riff(FORMAT, DATA)
    for size in range(len(file)):
        with pytest.raises(FormatError, match=r"cut off|not a WAV"):
            load_wav(file[:size])
    with pytest.raises(FormatError, match=r"offset 55, with 11 of its 200 bytes.*allow_truncated"):
        parse_wav(file[:55])
    np.testing.assert_array_equal(load_wav(file[:55], allow_truncated=True), SAMPLES[:5])


@pytest.mark.parametrize(
    ("file", "message"),
    [
        (b"fLaC" + bytes(50), "not a WAV.*fLaC.*AudioDecoder"),
        (riff(wav_format(0x11, bits=4), DATA), "format tag 17.*AudioDecoder"),
        (riff(wav_format(extensible=True)[:-8] + bytes(8), DATA), "format tag 65534"),
        (riff(wav_format(channels=0), DATA), "0 channels"),
        (riff(wav_format(bits=0), DATA), "0 bits"),
        (riff(wav_format(3, bits=24), DATA), "24 bits"),
        (riff(chunk(b"fmt ", bytes(8)), DATA), "too short"),
        (riff(DATA), "no format chunk"),
        (riff(FORMAT, chunk(b"LIST", b"", 2**32 - 8), DATA), "no data chunk"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_errors_say_what_is_wrong(file, message):
    with pytest.raises(FormatError, match=message):
        load_wav(file)
