"""Finds the snippets of the pages and of the docstrings."""

import ast
import re
import textwrap
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = {path.name: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
#: The API reference repeats the docstrings, whose examples are run where they are written.
WRITTEN_PAGES = [name for name in PAGES if not re.fullmatch(r"api.*\.md", name)]
#: These import Lightning or transformers, which is slow, so they have a test file of their own.
TRAINER_PAGES = ["README.md", "lightning.md", "huggingface.md"]

FENCE = re.compile(r"^( *)```(\w*)\n(.*?)^\1```$", re.M | re.S)
INDENTED = re.compile(r"\n\n((?:    .*\n?|\n(?=    ))+)")
INLINE_EXAMPLE = re.compile(r"(?:For example)?:\s+`([\w.]+\([^`]*\))`\.")


@dataclass(frozen=True)
class Block:
    path: Path
    line: int
    language: str
    text: str

    def __str__(self):
        return f"{self.path.name}:{self.line}"


def blocks_of(page, language=None):
    text = PAGES[page].read_text()
    blocks = [
        Block(PAGES[page], text.count("\n", 0, m.start(3)) + 1, m[2], textwrap.dedent(m[3]))
        for m in FENCE.finditer(text)
    ]
    return [block for block in blocks if language in (None, block.language)]


def prose_of(path):
    return FENCE.sub("", path.read_text())


def docstring_blocks(path):
    """The indented and inline examples. test_package.py runs those with `>>>`."""
    owners = (ast.Module, ast.ClassDef, ast.FunctionDef)
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, owners) and (text := ast.get_docstring(node)):
            for example in INDENTED.findall(text) + INLINE_EXAMPLE.findall(text):
                if ">>>" not in example:
                    yield Block(path, node.body[0].lineno, "python", textwrap.dedent(example))
