"""YAML text to plain data and back."""

import re
from functools import cache
from typing import Any

from spdl_nodes.config._errors import ConfigError
from spdl_nodes.io._extras import require

# Aliases let a few lines stand for billions of values.
_MOST_VALUES = 1_000_000
_FLOAT = "tag:yaml.org,2002:float"
# PyYAML would take 1e-3 for text.
_EXPONENT = re.compile(r"^[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$")


def _yaml() -> Any:
    return require("yaml", "config", "a YAML configuration")


@cache
def _with_exponents(base: Any) -> Any:
    dialect: Any = type(base.__name__, (base,), {})
    dialect.add_implicit_resolver(_FLOAT, _EXPONENT, list("-+.0123456789"))
    return dialect


def dumped(data: Any) -> str:
    yaml = _yaml()
    dumper = _with_exponents(yaml.SafeDumper)
    text: str = yaml.dump(data, Dumper=dumper, sort_keys=False, allow_unicode=True)
    return text


def parsed(text: str) -> Any:
    yaml = _yaml()
    try:
        loader = _with_exponents(yaml.SafeLoader)(text)
        root = loader.get_single_node()
        if root is None:
            return None
        _size(root, "", {})
        return loader.construct_document(root)
    except yaml.YAMLError as error:
        raise ConfigError("", f"this is not valid YAML: {error}") from None
    except RecursionError:
        raise ConfigError("", "the YAML is nested too deeply, or contains itself") from None


def _size(node: Any, path: str, sizes: dict[int, int]) -> int:
    """Count the values, and refuse a repeated key, of which PyYAML would keep the last."""
    if id(node) not in sizes:
        children: dict[str, Any] = {}
        if node.id == "sequence":
            children = {f"{path}[{at}]": child for at, child in enumerate(node.value)}
        for key, child in node.value if node.id == "mapping" else ():
            where = f"{path}.{key.value}".removeprefix(".")
            if where in children:
                raise ConfigError(where, f"given again on line {key.start_mark.line + 1}")
            children[where] = child
        sizes[id(node)] = 1 + sum(_size(child, where, sizes) for where, child in children.items())
    if sizes[id(node)] > _MOST_VALUES:
        raise ConfigError(path, f"it holds over {_MOST_VALUES:,} values; keep data in a file")
    return sizes[id(node)]
