"""Importing an optional dependency."""

from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any


def require_pillow(needed_by: str) -> Any:
    """Return `PIL.Image`. Most users have it from torchvision, so no extra names it."""
    try:
        from PIL import Image
    except ImportError as error:
        raise ImportError(f"{needed_by} needs Pillow: pip install pillow") from error
    return Image


def require(module: str, extra: str, needed_by: str | None = None) -> ModuleType:
    """Import `module`, or raise an error that names the extra which installs it."""
    package = module.partition(".")[0]
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != package:
            raise
        needed_by = needed_by or f"spdl_nodes.{extra}"
        raise ModuleNotFoundError(
            f"{needed_by} needs {package}: pip install 'spdl_nodes[{extra}]'", name=package
        ) from None


def require_torchcodec() -> Any:
    """Return torchcodec. pip cannot tell that its default build needs a CUDA build of torch."""
    try:
        return import_module("torchcodec")
    except OSError as error:
        if import_module("torch").version.cuda is not None:
            raise
        raise ImportError(
            "this torchcodec does not load beside a CPU-only torch; install its CPU build: "
            "pip install --force-reinstall --no-deps torchcodec, "
            "with the --index-url that torch came from (it ends in /whl/cpu)"
        ) from error


@cache
def pillow_stands_in() -> bool:
    """Whether torchcodec is missing or does not load, which is too slow to find out again."""
    try:
        import_module("torchcodec")
    except Exception:  # Its libraries fail in many ways.
        return True
    return False
