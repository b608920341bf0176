"""Windows and rates in exact arithmetic, and the frames that they choose."""

import math
from dataclasses import dataclass
from fractions import Fraction
from numbers import Rational
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Seconds: TypeAlias = float | Fraction

#: Matroska rounds timestamps to milliseconds: the frame of 1/15 s is stamped 0.067.
_ROUNDING = Fraction(1, 2000)
_FLOAT_ERROR = Fraction(1, 10**9)


def exact(name: str, value: Any) -> Fraction:
    """Return a number as a fraction. A float counts as the decimal that it prints as."""
    if isinstance(value, bool | str | bytes) or not hasattr(value, "__float__"):
        raise TypeError(f"{name} must be a number or a Fraction, got {value!r}")
    if isinstance(value, Rational):
        return Fraction(int(value.numerator), int(value.denominator))
    if not math.isfinite(value):
        raise ValueError(f"{name} must be finite, got {value!r}")
    return Fraction(repr(float(value)))


def window(start: Any, stop: Any) -> tuple[Fraction | None, Fraction | None]:
    """Check a user's `start` and `stop`, in seconds."""
    begin = None if start is None else exact("start", start)
    end = None if stop is None or stop == math.inf else exact("stop", stop)
    if begin is not None and end is not None and end <= begin:
        raise ValueError(f"stop must be after start, got start={start} and stop={stop}")
    return begin, end


def rate(fps: Any) -> Fraction | None:
    """Check a user's `fps`."""
    if fps is None:
        return None
    if (checked := exact("fps", fps)) <= 0:
        raise ValueError(f"fps must be above 0, got {fps}")
    return checked


def _slack(time_base: Fraction) -> Fraction:
    return min(time_base / 2, _ROUNDING)


def first_tick(seconds: Fraction, time_base: Fraction) -> int:
    """Return the first timestamp that is not before `seconds`."""
    return math.ceil((seconds - _slack(time_base)) / time_base)


def last_tick(seconds: Fraction, time_base: Fraction) -> int:
    """Return the last timestamp that is not after `seconds`."""
    return math.floor((seconds + _slack(time_base)) / time_base)


@dataclass(frozen=True)
class Span:
    """The frames that start in `[start, stop)`, or with `fps` those on screen at that rate."""

    start: Fraction | None = None
    stop: Fraction | None = None
    fps: Fraction | None = None

    def empty(
        self, name: str, held: tuple[Any, Any] | None = None, what: str = "frame"
    ) -> ValueError:
        """Return the error for a window with nothing in it. `held` is what the file does span."""
        start = "its start" if self.start is None else f"{float(self.start):g} s"
        stop = "its end" if self.stop is None else f"{float(self.stop):g} s"
        only = "" if held is None else f", only from {float(held[0]):g} s to {float(held[1]):g} s"
        return ValueError(
            f"{name} has no {what} from {start} to {stop}{only}; times are on the file's own "
            "clock, whose start media.probe gives"
        )


class Sampler:
    """Says how often a span takes each frame, given the timestamp of the first."""

    def __init__(self, span: Span, time_base: Fraction, first: int) -> None:
        self._fps = fps = span.fps
        origin = max(first * time_base, first * time_base if span.start is None else span.start)
        self._low = first_tick(origin, time_base)
        #: No frame from this timestamp on is taken.
        self.high = math.inf if span.stop is None else first_tick(span.stop, time_base)
        if fps is None:
            return
        step, offset = time_base * fps, (origin + _slack(time_base)) * fps
        self._scale = step.denominator * offset.denominator
        self._step, self._offset = int(step * self._scale), int(offset * self._scale)
        self._most = math.inf
        if span.stop is not None:
            self._most = math.ceil((span.stop - _FLOAT_ERROR - origin) * fps)

    def copies(self, pts: int, end: int) -> int:
        """For a frame that is on screen from `pts` up to `end`."""
        if pts >= self.high:
            return 0
        if self._fps is None:
            return int(pts >= self._low)
        return self._before(None if end >= self.high else end) - self._before(pts)

    def _before(self, tick: int | None) -> int:
        count = self._most if tick is None else -((self._offset - tick * self._step) // self._scale)
        return int(max(0, min(count, self._most)))


class Timeline:
    """When each frame of a video is shown."""

    def __init__(self, name: str, pts: NDArray[np.int64], duration: int, time_base: Fraction):
        """`pts` rises. `duration` is the last frame's, or 0 if that is unknown."""
        self.name, self.pts, self.time_base = name, pts, time_base
        if duration <= 0:
            duration = int(pts[-1] - pts[-2]) if len(pts) > 1 else 1
        self.ends = np.append(pts[1:], pts[-1] + duration)

    def __len__(self) -> int:
        return len(self.pts)

    def at(self, indices: NDArray[np.int64]) -> NDArray[np.int64]:
        outside = indices[(indices >= len(self)) | (indices < -len(self))]
        if len(outside):
            raise IndexError(f"{self.name} has {len(self)} frames, so no frame {outside[0]}")
        return indices % len(self)

    def during(self, span: Span) -> NDArray[np.int64]:
        sampler = Sampler(span, self.time_base, int(self.pts[0]))
        low = 0 if span.start is None else max(self.shown_at(span.start), 0)
        high = len(self) if span.stop is None else self.shown_at(span.stop) + 1
        copies = list(
            map(sampler.copies, self.pts[low:high].tolist(), self.ends[low:high].tolist())
        )
        if not any(copies):
            first, end = (int(each) * self.time_base for each in (self.pts[0], self.ends[-1]))
            raise span.empty(self.name, (first, end))
        return np.repeat(np.arange(low, high), copies)

    def shown_at(self, seconds: Fraction) -> int:
        """Return the last frame that starts by then, or -1."""
        tick = min(max(last_tick(seconds, self.time_base), int(self.pts[0]) - 1), int(self.pts[-1]))
        return int(self.pts.searchsorted(tick, "right")) - 1
