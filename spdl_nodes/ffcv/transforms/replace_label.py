from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from spdl_nodes.ffcv.pipeline._built_in import require_array, with_indices
from spdl_nodes.ffcv.pipeline.operation import Code, Declaration, Operation, State


class ReplaceLabel(Operation):
    """Gives `new_label` to the samples with these `indices`."""

    def __init__(self, indices: Sequence[int], new_label: int) -> None:
        self.indices, self.new_label = np.sort(indices), new_label

    def declare_state_and_memory(self, previous_state: State) -> Declaration:
        require_array(self, previous_state)
        return replace(previous_state, jit_mode=True), None

    def generate_code(self) -> Code:
        chosen, label = self.indices, self.new_label

        def relabel(labels: NDArray[Any], _: None, ids: NDArray[np.int64]) -> NDArray[Any]:
            labels[np.isin(ids, chosen)] = label
            return labels

        return with_indices(relabel)
