"""The migration tables leave no name out, and call only what exists, with arguments that fit."""

import ast
import inspect
import re
from pathlib import Path

import pytest
import torch
import torchdata.nodes

import spdl_nodes as sn

DOCS = Path(__file__).parents[2] / "docs"
PAGES = sorted(path.name for path in DOCS.glob("migration*.md"))
MODULES = {"sn": sn, "V": sn.vision, "media": sn.media}
NODES = {"node", "other", "part"}


def code_in(page, column):
    """The code spans in one column of the tables whose second column is ours."""
    tables = re.findall(r"^\| \S.* \| Here \| Differences \|\n((?:\|.*\n)+)", read(page), re.M)
    cells = [row.split("|")[1 + column] for table in tables for row in table.splitlines()]
    return [span for cell in cells for span in re.findall(r"`(.+?)`", cell)]


def read(page):
    return (DOCS / page).read_text()


def resolve(tree):
    """The object of ours that an expression names, if any. Raises if it is misspelt or misused."""
    match tree:
        case ast.Name(name):
            return sn.source([]) if name in NODES else MODULES.get(name)
        case ast.Attribute(owner, name) if (found := resolve(owner)) is not None:
            return getattr(found, name)
        case ast.Call(function, arguments, keywords) if (found := resolve(function)) is not None:
            signature = inspect.signature(found)
            signature.bind(*arguments, **{keyword.arg: None for keyword in keywords})
            return sn.source([]) if "Node[" in str(signature.return_annotation) else None
    return None


@pytest.mark.parametrize("page", PAGES)
def test_our_side_is_real_code(page):
    spans = [span for span in code_in(page, 1) if re.search(r"\b(sn|V|media|node)\.", span)]
    assert len(spans) > 40
    for span in spans:
        for tree in ast.walk(ast.parse(span)):
            resolve(tree)


@pytest.mark.parametrize("span", ["sn.io.load(x)", "node.take(1).head()", "node.batch(n=1)"])
def test_made_up_code_is_noticed(span):
    with pytest.raises((AttributeError, TypeError)):
        resolve(ast.parse(span, mode="eval").body)


def test_every_datapipe_of_torch_has_a_row():
    data = torch.utils.data
    names = data.IterDataPipe.functions | data.MapDataPipe.functions
    listed = set(re.findall(r"\.(\w+)\(", " ".join(code_in("migration_datapipes.md", 0))))
    assert "sharding_filter" in names
    assert {name for name in names if not name.startswith("_")} <= listed


def test_every_name_of_torchdata_nodes_and_argument_of_the_dataloader_has_a_row():
    listed = {re.match(r"\w+", span)[0] for span in code_in("migration.md", 0)}
    assert set(torchdata.nodes.__all__) <= listed
    assert set(inspect.signature(torch.utils.data.DataLoader.__init__).parameters) - listed == {
        "self"
    }
