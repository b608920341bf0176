"""Finds out why a graph is slow, and which settings make it fast. See docs/tuning.md."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from spdl_nodes.tuning.findings import Profile, StageProfile
    from spdl_nodes.tuning.pace import replay
    from spdl_nodes.tuning.settings import apply

__all__ = ["Profile", "StageProfile", "apply", "replay"]

# Imported on first use, because the tuner's own process has no need of torch.
_HOMES = {"Profile": "findings", "StageProfile": "findings", "apply": "settings", "replay": "pace"}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
