from dataclasses import replace
from typing import Any

import numpy as np
import torch

from spdl_nodes.ffcv.pipeline._built_in import (
    is_tensor,
    require_images,
    require_tensor,
    torch_dtype,
)
from spdl_nodes.ffcv.pipeline.operation import Code, Declaration, Operation, State
from spdl_nodes.io._gpu import as_device
from spdl_nodes.io._upload import move_tensor


class ToTensor(Operation):
    """Views the array as a tensor. Images stay `(N, H, W, C)`."""

    def declare_state_and_memory(self, previous_state: State) -> Declaration:
        dtype = torch_dtype(previous_state.dtype)
        return replace(previous_state, jit_mode=False, dtype=dtype), None

    def generate_code(self) -> Code:
        return lambda batch, _: torch.from_numpy(batch) if isinstance(batch, np.ndarray) else batch


class ToDevice(Operation):
    """Moves the batch. From here on, a pipeline runs on the thread and stream of the loop."""

    def __init__(self, device: torch.device | str | int, non_blocking: bool = True) -> None:
        self.device, self.non_blocking = as_device(device), non_blocking

    def declare_state_and_memory(self, previous_state: State) -> Declaration:
        require_tensor("ToDevice", previous_state)
        is_real = self.device.type not in ("cpu", "meta")
        if is_real and not torch.get_device_module(self.device).is_available():
            raise RuntimeError(
                f"ToDevice({str(self.device)!r}) needs a device that torch cannot find here. "
                "Run `spdl-nodes doctor`, or use ToDevice('cpu')."
            )
        return replace(previous_state, device=self.device), None

    def generate_code(self) -> Code:
        def move(batch: torch.Tensor, _: None) -> torch.Tensor:
            return move_tensor(batch, self.device) if self.non_blocking else batch.to(self.device)

        return move


class ToTorchImage(Operation):
    """Makes `(N, H, W, C)` into `(N, C, H, W)`.

    Args:
        channels_last: Leave the memory as it is. False copies it into planes.
        convert_back_int16: Take int16 for the bits of float16, which is how Numba code passes it.
    """

    def __init__(self, channels_last: bool = True, convert_back_int16: bool = True) -> None:
        self.channels_last, self.convert_int16 = channels_last, convert_back_int16

    def _dtype(self, given: Any) -> Any:
        return torch.float16 if self.convert_int16 and given is torch.int16 else given

    def declare_state_and_memory(self, previous_state: State) -> Declaration:
        require_tensor("ToTorchImage", previous_state)
        require_images(self, previous_state)
        height, width, channels = previous_state.shape
        dtype = self._dtype(previous_state.dtype)
        return replace(previous_state, shape=(channels, height, width), dtype=dtype), None

    def generate_code(self) -> Code:
        layout = torch.channels_last if self.channels_last else torch.contiguous_format

        def arrange(batch: torch.Tensor, _: None) -> torch.Tensor:
            images = batch.view(self._dtype(batch.dtype)).permute(0, 3, 1, 2)
            return images.contiguous(memory_format=layout)

        return arrange


class _Retyping(Operation):
    def __init__(self, target_dtype: Any) -> None:
        self.target_dtype = target_dtype

    def _target(self, is_for_tensor: bool) -> Any:
        return torch_dtype(self.target_dtype) if is_for_tensor else np.dtype(self.target_dtype)

    def declare_state_and_memory(self, previous_state: State) -> Declaration:
        if needs_tensor := isinstance(self.target_dtype, torch.dtype):
            require_tensor(f"{type(self).__name__}({self.target_dtype})", previous_state)
        dtype = self._target(needs_tensor or is_tensor(previous_state))
        return replace(previous_state, dtype=dtype), None


class Convert(_Retyping):
    """Casts the values to `target_dtype`, without scaling them."""

    def generate_code(self) -> Code:
        def convert(batch: Any, _: None) -> Any:
            if isinstance(batch, torch.Tensor):
                return batch.to(self._target(True))
            return batch.astype(self._target(False))

        return convert


class View(_Retyping):
    """Takes the same bits as `target_dtype`."""

    def generate_code(self) -> Code:
        return lambda batch, _: batch.view(self._target(isinstance(batch, torch.Tensor)))
