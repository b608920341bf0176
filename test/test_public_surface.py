"""The public names and their signatures are permanent: add to the listing, never change a line.

After adding one on purpose, write the listing anew with `python -m scripts.public_listing`.
"""

import ast
import inspect
from functools import cached_property
from pathlib import Path

import spdl_nodes as sn
from scripts.public_listing import listing
from scripts.public_names import (
    SPECIAL,
    exports,
    is_method,
    members,
    public_modules,
)


def test_the_public_surface_is_the_frozen_one():
    frozen = Path(__file__).parent / "frozen" / "public_surface.txt"
    assert listing() == frozen.read_text().split("\n")


def test_all_that_is_public_has_a_docstring():
    bare = []
    for module in public_modules():
        for name, value in exports(module).items() if "ffcv" not in module.__name__ else ():
            text = inspect.getdoc(value) or ""
            if not text or text.startswith(f"{name}("):  # A dataclass makes up its own.
                bare.append(name)
            for key, member in members(value).items() if inspect.isclass(value) else ():
                is_code = is_method(member) or isinstance(member, property | cached_property)
                documented = any(getattr(vars(b).get(key), "__doc__", "") for b in value.__mro__)
                if is_code and key not in SPECIAL and not documented:
                    bare.append(f"{name}.{key}")
    assert not bare, f"these need a docstring or an underscore: {bare}"


def test_type_checkers_see_the_names_that_are_imported_lazily():
    tree = ast.parse(Path(sn.__file__).read_text())
    (block,) = (n for n in tree.body if isinstance(n, ast.If) and isinstance(n.test, ast.Name))
    seen = {alias.asname or alias.name for node in block.body for alias in node.names}
    assert seen == {*sn._HOMES, *sn._SUBMODULES} == set(dir(sn))
    assert sn._HOMES.keys() <= set(sn.__all__)
