"""Every Python and YAML block of the pages runs, and so does each example in a docstring."""

import importlib
from pathlib import Path

import pytest
from given_names import FOR_PAGE, for_media, provide_project
from made_up_files import make_files
from manual import ROOT, TRAINER_PAGES, WRITTEN_PAGES, Block, blocks_of, docstring_blocks

import spdl_nodes as sn

PAGES = [page for page in WRITTEN_PAGES if page not in TRAINER_PAGES and blocks_of(page, "python")]
YAML = [block for page in WRITTEN_PAGES for block in blocks_of(page, "yaml")]
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): examples
    for path in sorted(ROOT.glob("spdl_nodes/**/*.py"))
    if (examples := list(docstring_blocks(path)))
}


@pytest.mark.parametrize("page", PAGES)
def test_page(page, session, server, monkeypatch):
    if page in FOR_PAGE:
        session.names |= FOR_PAGE[page](server, monkeypatch)
    session.run_page(blocks_of(page))


@pytest.mark.parametrize("module", MODULES)
def test_docstrings(module, session):
    session.names |= vars(importlib.import_module(module)) | session.names
    if module.startswith("spdl_nodes.media"):
        session.names |= {name: getattr(sn.media, name) for name in sn.media.__all__} | for_media()
    for block in MODULES[module]:
        session.run(block)


@pytest.mark.parametrize("block", YAML, ids=str)
def test_configuration(block, server, monkeypatch):
    make_files("train")
    provide_project(monkeypatch)
    if "_target_: spdl_nodes.config.build" in block.text:
        from hydra.utils import instantiate
        from omegaconf import OmegaConf

        config = OmegaConf.create(f"data_root: train\nbatch_size: 64\n{block.text}")
        with instantiate(config.train) as graph:
            assert len(next(graph)) == 64
    else:
        with sn.config.Definition.from_yaml(block.text).build() as graph:
            assert len(next(graph)["image"]) == 64


@pytest.mark.parametrize(
    ("code", "shown", "error"),
    [
        ("sn.source('x').map(int)", None, ValueError),
        ("x = torch.zeros(2)  # float32 (3,)", None, AssertionError),
        ("x = {'a': torch.zeros(2)}  # \"b\": float32 (2,)", None, AssertionError),
        ("print(1)", "2", AssertionError),
        ("pass", "ValueError: no", AssertionError),
    ],
)
def test_a_wrong_snippet_is_noticed(code, shown, error, session):
    with pytest.raises(error):
        session.run(Block(Path("page.md"), 1, "python", code), shown)
