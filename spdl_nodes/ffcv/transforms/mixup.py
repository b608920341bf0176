from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from spdl_nodes.engine.errors import whole_number
from spdl_nodes.ffcv.pipeline._built_in import require_array, require_tensor, with_indices
from spdl_nodes.ffcv.pipeline.operation import AllocationQuery, Code, Declaration, Operation, State


class _Mixup(Operation):
    """Each sample is mixed with the one before it. Give images and labels the same arguments."""

    def __init__(self, alpha: float, same_lambda: bool) -> None:
        if not alpha > 0:
            raise ValueError(f"alpha must be above 0, got {alpha}")
        self.alpha, self.same_lambda = alpha, same_lambda

    def _weights(self, ids: NDArray[np.int64]) -> NDArray[np.float64]:
        """The batch's last sample sets them, which is how two pipelines agree."""
        draws = np.random.RandomState(ids[-1] % 2**32)
        weights = draws.beta(self.alpha, self.alpha, 1 if self.same_lambda else len(ids))
        return np.broadcast_to(weights, len(ids))


class ImageMixup(_Mixup):
    """Blends each image with the one before it. Give `LabelMixup` the same arguments."""

    def declare_state_and_memory(self, previous_state: State) -> Declaration:
        require_array(self, previous_state)
        return previous_state, AllocationQuery(previous_state.shape, previous_state.dtype)

    def generate_code(self) -> Code:
        def mix(images: NDArray[Any], out: NDArray[Any], ids: NDArray[np.int64]) -> NDArray[Any]:
            exact = np.result_type(images.dtype, np.float32)
            for row, weight in enumerate(self._weights(ids).tolist()):
                mixed = np.subtract(images[row], images[row - 1], dtype=exact)
                mixed *= weight
                np.add(mixed, images[row - 1], out=out[row], casting="unsafe")
            return out

        return with_indices(mix)


class LabelMixup(_Mixup):
    """Gives float32 rows of the sample's label, the other's, and the weight of the first."""

    def declare_state_and_memory(self, previous_state: State) -> Declaration:
        require_array(self, previous_state)
        dtype = np.dtype(np.float32)
        return replace(previous_state, shape=(3,), dtype=dtype), AllocationQuery((3,), dtype)

    def generate_code(self) -> Code:
        def mix(labels: NDArray[Any], out: NDArray[Any], ids: NDArray[np.int64]) -> NDArray[Any]:
            own = labels.reshape(len(ids), -1)[:, 0]
            out.T[:] = own, np.roll(own, 1), self._weights(ids)
            return out

        return with_indices(mix)


class MixupToOneHot(Operation):
    """Turns what `LabelMixup` gave, as a tensor, into a weight for each class."""

    def __init__(self, num_classes: int) -> None:
        self.num_classes = whole_number("num_classes", num_classes, least=1)

    def declare_state_and_memory(self, previous_state: State) -> Declaration:
        require_tensor("MixupToOneHot", previous_state)
        return replace(previous_state, shape=(self.num_classes,)), None

    def generate_code(self) -> Code:
        def spread(mixed: torch.Tensor, _: None) -> torch.Tensor:
            weights = torch.stack([mixed[:, 2], 1 - mixed[:, 2]], dim=1)
            zeros = mixed.new_zeros(len(mixed), self.num_classes)
            return zeros.scatter_add_(1, mixed[:, :2].long(), weights)

        return spread
