from dataclasses import replace
from typing import Any

import numpy as np
import torch

from spdl_nodes import vision as V
from spdl_nodes.ffcv.pipeline._built_in import Fusing, is_tensor, require_images, torch_dtype
from spdl_nodes.ffcv.pipeline.operation import Code, Declaration, State
from spdl_nodes.nodes.fields.protocol import SampleOperation


class NormalizeImage(Fusing):
    """Gives `(pixel - mean) / std` as `type`, for arrays or for tensors on any device.

    `mean` and `std` have a number for each channel, on the scale of 0 to 255.
    """

    def __init__(self, mean: Any, std: Any, type: Any) -> None:
        self.mean, self.std = (np.array(each, np.float64).ravel() for each in (mean, std))
        self.dtype = torch_dtype(type)
        if not self.std.all():
            raise ValueError(f"std must not hold a zero, but is {std!r}")

    def declare_state_and_memory(self, previous_state: State) -> Declaration:
        require_images(self, previous_state)
        if is_tensor(previous_state):
            return replace(previous_state, dtype=self.dtype), None
        if self.dtype is torch.bfloat16:
            raise TypeError("no array holds bfloat16, so put ToTensor() before NormalizeImage")
        return replace(previous_state, dtype=torch.empty(0, dtype=self.dtype).numpy().dtype), None

    def _native(self, given: State) -> list[SampleOperation] | None:
        if self.dtype not in (torch.float16, torch.float32):
            return None
        mean, std = (self.mean / 255).tolist(), (self.std / 255).tolist()
        return [V.Normalize(mean, std), V.ToDtype(self.dtype)]

    def generate_code(self) -> Code:
        line, dtype = np.stack(np.broadcast_arrays(1 / self.std, -self.mean / self.std)), self.dtype
        exact = torch.promote_types(dtype, torch.float32)
        on_device: dict[torch.device, torch.Tensor] = {}

        def normalize(batch: Any, _: None) -> Any:
            images = torch.as_tensor(batch)
            if images.device not in on_device:  # A copy for each batch would wait for the device.
                on_device[images.device] = torch.tensor(line, dtype=exact).to(images.device)
            scale, shift = on_device[images.device]
            if isinstance(batch, torch.Tensor) and _has_channels_first(images):
                scale, shift = scale[:, None, None], shift[:, None, None]
            out = torch.empty_like(images, dtype=dtype if dtype.is_floating_point else exact)
            result = torch.addcmul(shift, images, scale, out=out).to(dtype)
            return result if isinstance(batch, torch.Tensor) else result.numpy()

        return normalize


def _has_channels_first(images: torch.Tensor) -> bool:
    first, last = (side in (1, 3, 4) for side in (images.shape[1], images.shape[-1]))
    return first and not (last and images.is_contiguous())
