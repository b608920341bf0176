"""Fast, exactly resumable data loading for PyTorch.

Names are imported on first use, so that `import spdl_nodes.io` does not load torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from spdl_nodes import io, vision
    from spdl_nodes.engine.errors import StateMismatch
    from spdl_nodes.io import File, FormatError
    from spdl_nodes.nodes.node import Node
    from spdl_nodes.nodes.source import source
    from spdl_nodes.sources.folder import image_folder, list_files

__version__ = "0.1.0"

__all__ = [
    "File",
    "FormatError",
    "Node",
    "StateMismatch",
    "image_folder",
    "io",
    "list_files",
    "source",
    "vision",
]

_SUBMODULES = ("io", "vision")
_HOMES = {
    "File": "io",
    "FormatError": "io",
    "Node": "nodes.node",
    "StateMismatch": "engine.errors",
    "image_folder": "sources.folder",
    "list_files": "sources.folder",
    "source": "nodes.source",
}

if not TYPE_CHECKING:  # Hidden from type checkers, so that they report a misspelt name.

    def __getattr__(name: str) -> Any:
        if name in _SUBMODULES:
            return import_module(f"{__name__}.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
        return value


def __dir__() -> list[str]:
    return __all__
