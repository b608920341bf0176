"""Tokenising and padding. See docs/text.md."""

from spdl_nodes.text._padding import Pad
from spdl_nodes.text._tokenizer import Tokenizer

__all__ = ["Pad", "Tokenizer"]
