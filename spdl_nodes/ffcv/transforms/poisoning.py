from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from spdl_nodes.ffcv.pipeline._built_in import require_array, require_images, with_indices
from spdl_nodes.ffcv.pipeline.operation import Code, Declaration, Operation, State


class Poison(Operation):
    """Lays `mask` over the samples with these `indices`, with the `(H, W)` opacity `alpha`."""

    def __init__(
        self, mask: Any, alpha: Any, indices: Sequence[int], clamp: Sequence[float] = (0, 255)
    ) -> None:
        self.mask, self.alpha = np.asarray(mask), np.asarray(alpha)
        self.indices, self.clamp = np.sort(indices), clamp

    def declare_state_and_memory(self, previous_state: State) -> Declaration:
        require_array(self, previous_state)
        require_images(self, previous_state)
        return replace(previous_state, jit_mode=True), None

    def generate_code(self) -> Code:
        opacity = self.alpha[..., None].astype(np.float64)
        overlay, chosen, (low, high) = self.mask * opacity, self.indices, self.clamp

        def poison(images: NDArray[Any], _: None, ids: NDArray[np.int64]) -> NDArray[Any]:
            for row in np.flatnonzero(np.isin(ids, chosen)):
                mixed = (images[row] * (1 - opacity) + overlay).astype(np.float32)
                images[row] = mixed.clip(low, high)
            return images

        return with_indices(poison)
