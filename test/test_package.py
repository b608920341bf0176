"""The package's layers, its lazy imports, and the examples in its docstrings."""

import ast
import doctest
import importlib
from pathlib import Path

import pytest
from graphs import run_script

import spdl_nodes as sn

PACKAGE = Path(sn.__file__).parent
SOURCES = sorted(path.relative_to(PACKAGE) for path in PACKAGE.rglob("*.py"))
#: From the bottom up. A module imports only from its own package and from lower layers.
LAYERS = [
    {"io"},
    {"engine"},
    {"storage"},
    {"nodes"},
    {"sources", "vision", "media", "text", "tables"},
    {"dataloader", "beton"},
    {"adapters", "config"},
    {"tuning"},
    {"testing", "lightning", "hf", "ffcv"},
    {"cli"},
    {"__init__", "__main__"},
]


def layer(package):
    return next(number for number, names in enumerate(LAYERS) if package in names)


def imported_packages(path):
    tree = ast.parse((PACKAGE / path).read_text())
    # A chaining method may import its node when it is called.
    for node in tree.body if path.match("nodes/*_methods.py") else ast.walk(tree):
        names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        if isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        yield from (name.split(".")[1] for name in names if name.startswith("spdl_nodes."))


def test_imports_point_down():
    upward = [
        f"{path} imports {other}"
        for path in SOURCES
        if (own := Path(path.parts[0]).stem) != "cli"  # It uses the public names, as users do.
        for other in imported_packages(path)
        if other != own and layer(other) >= layer(own)
    ]
    assert not upward


def test_io_and_the_worker_entry_points_do_not_import_torch():
    output = run_script(
        """
        import spdl_nodes, spdl_nodes.engine.shipment, spdl_nodes.engine.work
        print("numpy" in sys.modules)
        import spdl_nodes.io, spdl_nodes.engine.child, spdl_nodes.sources.paths
        print("torch" in sys.modules)
    """,
        fresh=True,
    )
    assert output.split() == ["False", "False"]


def test_every_public_name_resolves():
    assert all(getattr(sn, name) for name in sn.__all__)
    assert not hasattr(sn, "missing")


@pytest.mark.parametrize(
    "path", [path for path in SOURCES if ">>>" in (PACKAGE / path).read_text()], ids=str
)
def test_docstring_examples(path):
    import torch

    module = importlib.import_module(".".join(["spdl_nodes", *path.with_suffix("").parts]))
    result = doctest.testmod(module, extraglobs={"sn": sn, "torch": torch})
    assert result.attempted and not result.failed
