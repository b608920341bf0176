import pytest

from scripts import api_reference


@pytest.fixture(scope="module")
def pages():
    return api_reference.pages()


def test_the_reference_follows_the_docstrings(pages):
    written = {path.name: path.read_text() for path in api_reference.FOLDER.glob("*.md")}
    stale = [name for name in pages | written if pages.get(name) != written.get(name)]
    assert not stale, "run: python -m scripts.api_reference"


def test_it_has_signatures_inherited_methods_and_examples(pages):
    assert "Node.take(n: int) -> Node[T]" in pages["node.md"]
    assert "```pycon\n>>> " in pages["node.md"]
    assert "## RandomResizedCrop\n" in pages["vision.md"]
