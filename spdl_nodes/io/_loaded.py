"""Recognising other libraries' objects without importing those libraries."""

import sys


def is_instance(value: object, module_name: str, class_name: str) -> bool:
    """Without the module there can be no instance."""
    kind = getattr(sys.modules.get(module_name), class_name, None)
    return isinstance(kind, type) and isinstance(value, kind)
