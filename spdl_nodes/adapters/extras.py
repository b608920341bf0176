"""Importing a trainer, which is an optional dependency."""

from importlib import import_module
from types import ModuleType


def require(module: str, extra: str) -> ModuleType:
    package = module.partition(".")[0]
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != package:
            raise
        raise ModuleNotFoundError(
            f"spdl_nodes.{extra} needs {package}: pip install 'spdl_nodes[{extra}]'", name=package
        ) from None
