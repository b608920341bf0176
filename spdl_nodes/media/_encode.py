"""Images, audio and video to a file, in one call."""

from collections.abc import Mapping
from fractions import Fraction
from typing import Any, Unpack

import torch
from numpy.typing import NDArray

from spdl_nodes.engine.errors import one_of, whole_number
from spdl_nodes.io._image_codecs import encode_image
from spdl_nodes.media._arrays import as_float_samples, as_frames, as_tensor
from spdl_nodes.media._output import Output, format_of
from spdl_nodes.media._pyav import explained, pyav, video_frame
from spdl_nodes.media._writer import VideoOptions, Writer

#: PyAV's encoders, and the pixel format in which each keeps what it is given.
_LOSSLESS = {
    "png": ("png", {"gray16le": "gray16be", "rgb48le": "rgb48be", "rgba64le": "rgba64be"}),
    "tiff": ("tiff", {}),
    "bmp": ("bmp", {"rgb24": "bgr24", "rgba": "bgra"}),
    "webp": ("libwebp", {"gray": "bgra", "rgb24": "bgra", "rgba": "bgra"}),
}
_SYNONYMS = {"jpg": "jpeg", "tif": "tiff"}


def save_image(
    dst: Any, image: Any, *, format: str | None = None, quality: int | None = None
) -> None:
    """Write `(C, H, W)` or `(H, W)` pixels to a path or a binary file object.

    JPEG and PNG take uint8 grey or RGB. With the `av` extra, PNG and TIFF also take RGBA and
    uint16, and there are BMP and WebP. `quality`, from 1 to 100, is for JPEG (75 by default) and
    WebP (lossless by default).
    """
    format = format_of(dst, format)
    format = _SYNONYMS.get(format, format)
    one_of("format", format, ("jpeg", *_LOSSLESS))
    if quality is not None:
        if format not in ("jpeg", "webp"):
            raise ValueError(f"{format} is lossless, and has no quality=")
        if (quality := whole_number("quality", quality, 1)) > 100:
            raise ValueError(f"quality must be at most 100, got {quality}")
    given = as_tensor(image)
    pixels = given[None] if given.ndim == 2 else given
    is_shaped = pixels.ndim == 3 and len(pixels) in (1, 3, 4) and pixels.numel()
    if not is_shaped or pixels.dtype not in (torch.uint8, torch.uint16):
        raise TypeError(
            "an image must be uint8 or uint16 (C, H, W) with 1, 3 or 4 channels, got "
            f"{given.dtype} {tuple(given.shape)}; scale floats to 0..255, and permute channels "
            "that come last"
        )
    is_plain = pixels.dtype == torch.uint8 and len(pixels) != 4
    if format == "jpeg" and not is_plain:
        raise ValueError("JPEG holds neither alpha nor 16 bits; save a PNG, or drop them first")
    if format in ("jpeg", "png") and is_plain:
        data = encode_image(pixels, format.upper(), quality or 75)
    else:
        data = _by_pyav(pixels.numpy(force=True), format, quality)
    with Output(dst) as output:
        output.write(data)


def _by_pyav(pixels: NDArray[Any], format: str, quality: int | None) -> bytes:
    av = pyav(f"saving this image as {format}")
    codec, stored_as = _LOSSLESS[format]
    frame, encoder = video_frame(av, pixels), av.CodecContext.create(codec, "w")
    stored = stored_as.get(frame.format.name, frame.format.name)
    if stored not in {each.name for each in encoder.codec.video_formats}:
        raise ValueError(f"{format} cannot hold {pixels.dtype} {pixels.shape}; save a PNG")
    encoder.width, encoder.height, encoder.pix_fmt = frame.width, frame.height, stored
    encoder.time_base = Fraction(1)
    if format == "webp":
        encoder.options = {"lossless": "1"} if quality is None else {"quality": str(quality)}
    with explained(av, f"cannot encode {pixels.shape} as {format}"):
        return b"".join(map(bytes, [*encoder.encode(frame), *encoder.encode(None)]))


def save_audio(
    dst: Any,
    audio: Any,
    sample_rate: int | None = None,
    *,
    format: str | None = None,
    bit_rate: int | None = None,
    codec: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> None:
    """Write an `Audio`, or `(channels, samples)` at `sample_rate`, to a path or a file object.

    The options are those of `Writer` and its `add_audio`. The usual WAV has 16-bit samples.
    """
    with Writer(dst, format=format) as writer:
        samples, rate = as_float_samples(audio, sample_rate)
        track = writer.add_audio(
            rate, len(samples), bit_rate=bit_rate, codec=codec, options=options
        )
        track.write(samples)


def save_video(
    dst: Any,
    frames: Any,
    fps: float | Fraction,
    *,
    audio: Any = None,
    audio_codec: str | None = None,
    format: str | None = None,
    **options: Unpack[VideoOptions],
) -> None:
    """Write uint8 `(T, C, H, W)` or a `Video` at a constant `fps`, with an `Audio` beside it.

    The options are those of `Writer` and its `add_video`. An `audio_codec`, like "flac", needs the
    `av` extra.
    """
    pixels = as_frames(frames)
    if audio is not None and not hasattr(audio, "sample_rate"):
        raise TypeError("audio= needs a rate, so wrap it: media.Audio(samples, sample_rate)")
    if audio is None and audio_codec is not None:
        raise ValueError(f"audio_codec={audio_codec!r} has nothing to encode; pass audio= too")
    with Writer(dst, format=format) as writer:
        video = writer.add_video((pixels.shape[2], pixels.shape[3]), fps, **options)
        if audio is None:
            video.write(pixels)
            return
        samples, rate = as_float_samples(audio, None)
        sound = writer.add_audio(rate, len(samples), codec=audio_codec)
        # In turns, so that the muxer can interleave them.
        step = max(round(fps), 1)
        for first in range(0, len(pixels), step):
            video.write(pixels[first : first + step])
            end = None if first + step >= len(pixels) else round((first + step) * rate / fps)
            sound.write(samples[:, round(first * rate / fps) : end])
