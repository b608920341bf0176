"""Between our audio and video and the frames of a filter graph."""

from collections.abc import Iterator
from fractions import Fraction
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from spdl_nodes.io import FormatError
from spdl_nodes.media._arrays import as_float_samples, as_tensor
from spdl_nodes.media._audio import Audio
from spdl_nodes.media._forced import decoder_context
from spdl_nodes.media._pyav import audio_frame, open_whole, pyav, unreadable, video_frame
from spdl_nodes.media._pyav_packets import parameters_of
from spdl_nodes.media._source import open_source
from spdl_nodes.media._video import Video

#: FFmpeg's rate for pictures that have none.
_DEFAULT_FPS = 25
_SAMPLES_A_FRAME = 1 << 14


class Feed:
    """Makes the frames of one input, with times that start at 0."""

    def __init__(self, label: str, kind: str) -> None:
        self._label, self.kind, self._av = label, kind, pyav("FilterGraph")
        #: When its first frame was shown, in seconds.
        self.start: Fraction | None = None
        self.fps: Fraction | None = None
        #: The number of dimensions, if it is given bare pixels.
        self.dimensions: int | None = None
        self._count = 0

    def frames(self, value: Any) -> Iterator[Any]:
        if hasattr(value, "sample_rate"):
            kind, frames = "audio", self._of_audio(value)
        elif hasattr(value, "pts_seconds"):
            kind, frames = "video", self._of_video(value)
        elif isinstance(value, torch.Tensor | np.ndarray) and value.ndim + value.itemsize > 2:
            kind, frames = "video", self._of_pixels(as_tensor(value).numpy(force=True))
        else:
            return self._of_file(value)
        if kind != self.kind:
            fix = "; for samples, pass media.Audio(data, sample_rate)" if kind == "video" else ""
            raise TypeError(f"the input [{self._label}] takes {self.kind}, got {kind}{fix}")
        return frames

    def _of_audio(self, audio: Any) -> Iterator[Any]:
        samples, rate = as_float_samples(audio, None)
        if self.start is None:
            self.start = Fraction(round(audio.pts_seconds * rate), rate)
        for first in range(0, samples.shape[1], _SAMPLES_A_FRAME):
            frame = audio_frame(self._av, samples[:, first : first + _SAMPLES_A_FRAME], rate)
            frame.pts, frame.time_base = self._count, Fraction(1, rate)
            self._count += frame.samples
            yield frame

    def _of_video(self, video: Any) -> Iterator[Any]:
        base, stamps = video.time_base, video.pts.tolist()
        ticks = [round(each / base) for each in video.duration_seconds.tolist()]
        if stamps != sorted(stamps):
            raise ValueError(f"the frames at [{self._label}] must be in the order of time")
        if self.start is None and stamps:
            self.start = stamps[0] * base
            span = stamps[-1] - stamps[0]
            step = Fraction(span, len(stamps) - 1) if span else ticks[0]
            self.fps = (1 / (step * base)).limit_denominator(1001) if step else None
        for index, image in enumerate(video.data.numpy(force=True)):
            frame = video_frame(self._av, image)
            frame.pts, frame.time_base = stamps[index] - round((self.start or 0) / base), base
            # Frames that were sampled sparsely last until the next, as the last does too.
            frame.duration = round(1 / (self.fps * base)) if self.fps else ticks[index]
            yield frame

    def _of_pixels(self, pixels: NDArray[Any]) -> Iterator[Any]:
        if pixels.ndim not in (3, 4):
            raise TypeError(f"pixels must be (C, H, W) or (T, C, H, W), got {pixels.shape}")
        self.dimensions, self.fps = pixels.ndim, Fraction(_DEFAULT_FPS)
        for image in pixels if pixels.ndim == 4 else [pixels]:
            frame = video_frame(self._av, image)
            frame.pts, frame.duration, frame.time_base = self._count, 1, 1 / self.fps
            self._count += 1
            yield frame

    def _of_file(self, src: Any) -> Iterator[Any]:
        source = open_source(src)
        if self.start is not None:
            raise TypeError(f"{source.name} is a whole input, so it must be the only chunk")
        with open_whole(self._av, source) as container, unreadable(self._av, source):
            if (stream := container.streams.best(self.kind)) is None:
                raise FormatError(f"{source.name} has no {self.kind} stream")
            self.fps = stream.guessed_rate if self.kind == "video" else None
            decoder = stream.codec_context
            decoder.thread_count = 1
            if source.decoding is not None and source.decoding.kind == self.kind:
                parameters = parameters_of(stream, source.name)
                with source.reading():
                    decoder = decoder_context(self._av, source.decoding, parameters)
            frames = (each for packet in container.demux(stream) for each in decoder.decode(packet))
            zero = None
            for count, frame in enumerate(frames):
                frame.time_base = stream.time_base
                if frame.pts is None:  # A bare H.264 stream.
                    frame.pts = round(count / (self.fps or _DEFAULT_FPS) / stream.time_base)
                if zero is None:
                    zero = frame.pts
                    is_mp3 = container.format.name == "mp3"
                    self.start = Fraction(0) if is_mp3 else zero * stream.time_base
                frame.pts -= zero
                yield frame


def size_of(frame: Any) -> int:
    return sum(plane.buffer_size for plane in frame.planes)


def gathered(frames: list[Any], feeds: list[Feed]) -> Any:
    """Join one output's frames, on the clock of the first input of their kind."""
    kind = "audio" if hasattr(frames[0], "sample_rate") else "video"
    like = min(feeds, key=lambda feed: feed.kind != kind, default=None)
    start, base = (like and like.start) or 0, frames[0].time_base
    if kind == "audio":
        rate = frames[0].sample_rate
        rows = [frame.to_ndarray().reshape(frame.samples, -1) for frame in frames]
        data = torch.from_numpy(np.concatenate(rows).T.copy())
        return Audio(data, rate, round((start + (frames[0].pts or 0) * base) * rate))
    data = _stacked(frames)
    if like is not None and like.dimensions is not None:
        return data[0] if like.dimensions == 3 and len(data) == 1 else data
    # A filter such as fps makes the time base too coarse to hold the start.
    finer = (start / base).denominator if start else 1
    pts = torch.tensor([frame.pts * finer for frame in frames]) + int(start / base * finer)
    lasting = torch.tensor(
        [float((frame.duration or 0) * base) for frame in frames], dtype=torch.float64
    )
    return Video(data=data, pts=pts, time_base=base / finer, duration_seconds=lasting)


def _stacked(frames: list[Any]) -> torch.Tensor:
    format = frames[0].format
    try:
        images = np.stack([frame.to_ndarray() for frame in frames])
    except (ValueError, AssertionError) as error:
        raise ValueError(
            f"a filter graph's {format.name} frames of {frames[0].width}x{frames[0].height} make "
            f"no tensor ({error}); end it with one size, and a format like rgb24, gray or yuv444p"
        ) from None
    tensor = torch.from_numpy(images)
    if tensor.ndim == 3:
        return tensor[:, None]
    is_last = tensor.shape[1:3] == (frames[0].height, frames[0].width)
    return tensor.permute(0, 3, 1, 2) if is_last else tensor
