import torch

from spdl_nodes.ffcv.pipeline._built_in import require_tensor
from spdl_nodes.ffcv.pipeline.operation import Code, Declaration, Operation, State


class ModuleWrapper(Operation):
    """Calls a module on the batch. A loader wraps the modules in a pipeline by itself."""

    def __init__(self, module: torch.nn.Module) -> None:
        self.module = module

    def declare_state_and_memory(self, previous_state: State) -> Declaration:
        require_tensor(type(self.module).__name__, previous_state)
        return previous_state, None

    def generate_code(self) -> Code:
        return lambda batch, _: self.module(batch)
