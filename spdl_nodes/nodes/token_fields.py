"""The names and fill values of the fields that go with tokens, for packing and padding."""

from collections.abc import Mapping
from numbers import Real
from typing import Any

from spdl_nodes.engine.errors import describe

#: What torch's cross entropy leaves out.
IGNORED_LABEL = -100


def token_field(item: Mapping[Any, Any], key: Any) -> Any:
    """Return `key`, or if that is None the usual name of tokens that `item` has, if any."""
    if key is not None:
        return key
    for name in ("tokens", "input_ids"):
        if hasattr(item.get(name), "__len__"):
            return name
    return None


def checked_fills(fields: Any) -> dict[Any, Any]:
    if fields is None:
        return {}
    if not isinstance(fields, Mapping) or not all(isinstance(v, Real) for v in fields.values()):
        raise TypeError(
            "fields must give each field's padding, as in {'weights': 0.0}, "
            f"got {describe(fields)}"
        )
    return dict(fields)
