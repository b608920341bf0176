"""Audio operations for `.fields`. A field's list fuses, so a crop decodes only what it needs."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from fractions import Fraction
from numbers import Real
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray

from spdl_nodes.engine.errors import describe
from spdl_nodes.io._file import unwrapped
from spdl_nodes.media._audio import as_samples
from spdl_nodes.media._audio_convert import checked_format, checked_rate
from spdl_nodes.media._audio_open import open_recording, open_to_crop
from spdl_nodes.media._audio_recording import InMemory, Recording
from spdl_nodes.media._audio_window import Converted, nearest_sample
from spdl_nodes.media._demuxers import checked_stream
from spdl_nodes.media._source import open_source
from spdl_nodes.nodes.fields.protocol import Decoder, SampleOperation


class _AudioOperation(SampleOperation):
    _takes_floats = True

    @classmethod
    def _fuse(cls, operations: Sequence[SampleOperation]) -> Decoder:
        return _AudioDecoder(operations, None)


@dataclass(frozen=True)
class DecodeAudio(_AudioOperation):
    """Decode to float32 `(channels, samples)`. The arguments are those of `load_audio`.

    It is implicit before the other audio operations. One batch must have one rate.
    """

    _decodes: ClassVar[bool] = True
    sample_rate: int | None = None
    channels: int | None = None
    _: KW_ONLY
    stream: int | None = None
    exact: bool = True

    def __post_init__(self) -> None:
        checked_format(self.sample_rate, self.channels)
        checked_stream(self.stream)


@dataclass(frozen=True)
class Resample(_AudioOperation):
    """Bring each recording from its own rate to `sample_rate`."""

    sample_rate: int

    def __post_init__(self) -> None:
        checked_rate(self.sample_rate)


@dataclass(frozen=True)
class _Crop(_AudioOperation):
    seconds: float | Fraction

    def __post_init__(self) -> None:
        _check_seconds(self.seconds)

    def _first_sample(self, spare: int, seed: int) -> int:
        return spare // 2


class CenterAudioCrop(_Crop):
    """Keep the middle `seconds`. A shorter recording is an error, unless `PadAudio` follows."""


class RandomAudioCrop(_Crop):
    """Keep `seconds` from a random sample on. Shorter is an error, unless `PadAudio` follows."""

    draws = True

    def _first_sample(self, spare: int, seed: int) -> int:
        return seed * (spare + 1) >> 64


@dataclass(frozen=True)
class PadAudio(_AudioOperation):
    """Add silence up to `seconds`, or up to the batch's longest recording.

    The true lengths, in samples, become the int64 field `lengths`: "audio_lengths" by default for
    the field "audio". A recording that is longer than `seconds` is an error; crop it first.
    """

    seconds: float | Fraction | None = None
    _: KW_ONLY
    lengths: str | None = None

    def __post_init__(self) -> None:
        if self.seconds is not None:
            _check_seconds(self.seconds)
        if not isinstance(self.lengths, str | None):
            raise TypeError(f"lengths must be a field's name, got {describe(self.lengths)}")


def _check_seconds(seconds: Any) -> None:
    if isinstance(seconds, bool) or not isinstance(seconds, Real):
        raise TypeError(f"seconds must be a number or a Fraction, got {describe(seconds)}")
    if not 0 < float(seconds) < math.inf:
        raise ValueError(f"seconds must be above 0 and finite, got {seconds}")


def _samples_in(seconds: float | Fraction, rate: int) -> int:
    return max(nearest_sample(Fraction(str(seconds)), rate), 1)


@dataclass
class _Decoded:
    """One sample on its way to the batch."""

    data: NDArray[np.float32]
    rate: int

    def __getitem__(self, index: Any) -> NDArray[np.float32]:
        return self.data[index]  # type: ignore[no-any-return]


class _AudioDecoder(Decoder):
    dtype = np.dtype(np.float32)

    def __init__(self, operations: Sequence[SampleOperation], given_rate: int | None) -> None:
        """With a `given_rate`, the values are bare samples from an earlier step."""
        self._given_rate, self._options = given_rate, DecodeAudio()
        self._crop: _Crop | None = None
        self._pad: PadAudio | None = None
        for operation in operations:
            self._add(operation)
        self._rate, channels = self._options.sample_rate or given_rate, self._options.channels
        self.shape = None
        if self._crop and self._rate and channels and not self._pad:
            self.shape = channels, _samples_in(self._crop.seconds, self._rate)

    def _add(self, operation: SampleOperation) -> None:
        if self._pad is not None:
            raise ValueError(f"{operation!r} cannot follow PadAudio; move it before")
        if isinstance(operation, DecodeAudio):
            self._options = operation
        elif isinstance(operation, Resample):
            if self._options.sample_rate not in (None, operation.sample_rate):
                raise ValueError(f"{operation!r} would resample a second time; keep one rate")
            self._options = replace(self._options, sample_rate=operation.sample_rate)
        elif isinstance(operation, _Crop):
            if self._crop is not None:
                raise ValueError(f"{operation!r} follows {self._crop!r}; keep one crop")
            self._crop = operation
        elif isinstance(operation, PadAudio):
            self._pad = operation
        else:
            raise TypeError(f"{operation!r} is not an audio operation, but its list has some")

    def resume(self, operations: Sequence[SampleOperation]) -> Decoder:
        if self._rate is None:
            raise TypeError(
                f"{operations[0]!r} needs to know the sample rate of the step before it; start the "
                "list with DecodeAudio(sample_rate=...)"
            )
        return _AudioDecoder(operations, self._rate)

    def decode(self, value: Any, seed: int) -> Any:
        return self._decode(value, seed, None)

    def decode_into(
        self, values: Sequence[Any], seeds: NDArray[np.uint64], out: NDArray[Any]
    ) -> dict[int, Exception]:
        errors = {}
        for row, seed in enumerate(seeds.tolist()):
            try:
                self._decode(values[row], seed, out[row])
            except Exception as error:
                errors[row] = error
        return errors

    def _decode(self, value: Any, seed: int, out: NDArray[np.float32] | None) -> _Decoded:
        recording = self._open(value)
        converted = Converted(recording, self._rate, self._options.channels)
        rate, pad = converted.rate, self._pad
        if self._crop is None:
            data = converted.read(0, None)
        else:
            size = _samples_in(self._crop.seconds, rate)
            first = self._crop._first_sample(max(converted.length() - size, 0), seed)
            data = converted.read(first, first + size, out)
            if data.shape[1] < size and pad is None:
                raise ValueError(
                    f"{recording.name} has {data.shape[1] / rate:g} s of audio, too little for "
                    f"{self._crop!r}; add PadAudio({self._crop.seconds}) after the crop"
                )
        if pad and pad.seconds and data.shape[1] > _samples_in(pad.seconds, rate):
            raise ValueError(
                f"{recording.name} has {data.shape[1] / rate:g} s of audio, more than PadAudio's "
                f"{pad.seconds} s; put RandomAudioCrop or CenterAudioCrop before it"
            )
        return _Decoded(data, rate)

    def _open(self, value: Any) -> Recording:
        if self._given_rate is not None:
            return InMemory("the sample", as_samples(value), self._given_rate)
        if held := _already_decoded(value):
            return InMemory("the sample", as_samples(held[0]), checked_rate(held[1]))
        source, options = open_source(unwrapped(value)), self._options
        if self._crop is None:
            return open_recording(source, options.stream, "whole")
        return open_to_crop(source, options.stream, float(self._crop.seconds), options.exact)

    def as_tensor(self, batch: NDArray[Any]) -> torch.Tensor:
        if self._pad is not None:
            raise TypeError(
                "PadAudio makes the batch, so it must be the last per-sample step of its list, "
                "without stack=False"
            )
        return torch.from_numpy(batch)

    def collate(
        self, name: str, samples: list[_Decoded], empty: Callable[..., NDArray[Any]]
    ) -> tuple[torch.Tensor, dict[str, Any]]:
        where, pad = f"one batch of field {name!r} has recordings", self._pad
        rate = _only({each.rate for each in samples}, where, "Hz", "add Resample(rate)")
        counts = {len(each.data) for each in samples}
        channels = _only(counts, where, "channels", "start with DecodeAudio(channels=1)")
        lengths = [each.data.shape[1] for each in samples]
        if pad is None:
            _only(set(lengths), where, "samples", "add a crop or PadAudio(), or pass stack=False")
        size = _samples_in(pad.seconds, rate) if pad and pad.seconds else max(lengths)
        batch = empty((len(samples), channels, size), self.dtype)
        for row, each, length in zip(batch, samples, lengths, strict=True):
            row[:, :length], row[:, length:] = each.data, 0
        if pad is None:
            return torch.from_numpy(batch), {}
        counted = torch.from_numpy(np.array(lengths, np.int64))
        return torch.from_numpy(batch), {pad.lengths or f"{name}_lengths": counted}


def _only(values: set[int], where: str, unit: str, fix: str) -> int:
    if len(values) > 1:
        raise ValueError(f"{where} of {min(values)} and {max(values)} {unit}; {fix}")
    return values.pop()


def _already_decoded(value: Any) -> tuple[Any, Any] | None:
    """Return the samples and rate of an `Audio`, or of torchcodec's or Hugging Face's like."""
    if hasattr(value, "get_all_samples"):
        value = value.get_all_samples()
    if hasattr(value, "sample_rate"):
        return value.data, value.sample_rate
    if isinstance(value, Mapping) and "array" in value:
        return value["array"], value["sampling_rate"]
    if isinstance(value, np.ndarray | torch.Tensor) and (value.itemsize > 1 or value.ndim > 1):
        raise TypeError("bare samples have no rate; wrap them in media.Audio(data, sample_rate)")
    return None
