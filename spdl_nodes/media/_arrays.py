"""A user's pixels and samples, checked and in the form that encoders and filters take."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from spdl_nodes.engine.errors import describe
from spdl_nodes.media._audio import Audio, as_samples, convert_audio


def as_tensor(data: Any) -> torch.Tensor:
    """Return a tensor, an array or the pixels of a `Video` as a tensor."""
    data = data.data if hasattr(data, "pts_seconds") else data
    if not isinstance(data, torch.Tensor | np.ndarray):
        raise TypeError(f"expected pixels as a tensor or an array, got {describe(data)}")
    return data if isinstance(data, torch.Tensor) else torch.from_numpy(np.array(data))


def as_frames(data: Any) -> torch.Tensor:
    given = as_tensor(data)
    frames = given[None] if given.ndim == 3 else given
    if frames.ndim != 4 or frames.dtype != torch.uint8 or frames.shape[1] not in (1, 3):
        raise TypeError(
            f"frames must be uint8 (T, 3, H, W) or (T, 1, H, W), got {given.dtype} "
            f"{tuple(given.shape)}; scale floats to 0..255, and permute channels that come last"
        )
    return frames.expand(-1, 3, -1, -1)


def as_float_samples(data: Any, sample_rate: int | None) -> tuple[NDArray[np.float32], int]:
    """Return an `Audio`'s samples and rate, or bare samples and `sample_rate`."""
    if hasattr(data, "sample_rate"):
        if sample_rate not in (None, data.sample_rate):
            raise ValueError(
                f"the audio is at {data.sample_rate} Hz, not {sample_rate}; resample it with "
                f"convert_audio(audio, sample_rate={sample_rate})"
            )
        data, sample_rate = data.data, data.sample_rate
    elif sample_rate is None:
        raise TypeError("bare samples need a sample_rate")
    given: Any = as_samples(data)
    samples = convert_audio(Audio(given, sample_rate)).data.numpy()
    if not np.isfinite(samples).all():
        raise ValueError("the samples hold NaN or infinity")
    return samples, sample_rate
