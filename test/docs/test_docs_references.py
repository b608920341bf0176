"""What the pages point to exists: links, commands, names and their arguments, and files."""

import ast
import contextlib
import importlib.util
import inspect
import re
import shlex
import tomllib

import pytest
import torch
from manual import FENCE, PAGES, ROOT, WRITTEN_PAGES, blocks_of, prose_of

import spdl_nodes as sn
from spdl_nodes.cli import _parser

MARKDOWN = [
    path
    for pattern in ("*.md", "docs/**/*.md", "examples/*.md", "tutorials/*.md", "spdl_nodes/**/*.md")
    for path in sorted(ROOT.glob(pattern))
]
EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
TARGETS = re.findall(r"^([\w.-]+):", (ROOT / "Makefile").read_text(), re.M)
#: Somebody else's programs, whose arguments are not checked.
OTHER_PROGRAMS = {"pip", "sudo", "git", "cd", "torchrun", "cibuildwheel", "jupytext", "jupyter"}
#: Whose methods the pages write as `.name()`, besides those of a node.
OTHER_CLASSES = (sn.File, sn.Stats, sn.config.Definition, torch.Tensor)
ALIASES = {"sn": "sn", "V": "sn.vision", "T": "sn.tables", "media": "sn.media", "node": "sn.Node"}


def inline_code(page):
    return [" ".join(code.split()) for code in re.findall(r"`([^`]+)`", prose_of(PAGES[page]))]


def anchors_of(path):
    headings = re.findall(r"^#+ (.*)", prose_of(path), re.M)
    named = re.findall(r'<a (?:id|name)="([^"]+)"', path.read_text())
    return [
        re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings
    ] + named


def resolves(link, origin):
    name, _, anchor = link.partition("#")
    target = origin.parent / name if name else origin
    return target.exists() and (not anchor or anchor in anchors_of(target))


def links_of(path):
    return re.findall(r"\]\((?!\w+://)([^)\s]+)\)", re.sub(r"`[^`]*`", "", prose_of(path)))


def test_links_and_anchors_resolve():
    links = [(link, path) for path in MARKDOWN for link in links_of(path)]
    assert len(links) > 100
    assert not [f"{path.name}: {link}" for link, path in links if not resolves(link, path)]


def test_the_readme_lists_every_page():
    listed = {link.partition("#")[0] for link in links_of(PAGES["README.md"])}
    assert not {f"docs/{page}" for page in WRITTEN_PAGES if page != "README.md"} - listed


def test_the_pages_that_the_source_names_exist():
    sources = [*ROOT.glob("spdl_nodes/**/*.py"), *ROOT.glob("csrc/**/*.cpp")]
    named = {name for path in sources for name in re.findall(r"docs/\w+\.md", path.read_text())}
    assert named
    assert not [name for name in named if not (ROOT / name).exists()]


@pytest.mark.parametrize("page", WRITTEN_PAGES)
def test_no_block_escapes_the_tests(page):
    assert "```" not in FENCE.sub("", PAGES[page].read_text())
    before = None
    for block in blocks_of(page):
        assert block.language in ("python", "yaml", "sh", "text"), f"no test reads {block}"
        assert block.language != "text" or before == "python", f"no code gives the text at {block}"
        before = block.language


def check_command(words):
    while re.match(r"[A-Z_]+=", words[0]):
        words = words[1:]
    match [words[0].rpartition("/")[2], *words[1:]]:
        case ["spdl-nodes", *arguments] | ["python", "-m", "spdl_nodes", *arguments]:
            _parser().parse_args(arguments)
        case ["make", target, *_]:
            assert target in TARGETS
        case ["python", "-m", module, *_]:
            assert module == "pip" or importlib.util.find_spec(module)
        case ["python", script, *_]:
            assert "/" not in script or (ROOT / script).exists()
        case ["pytest", *arguments]:
            assert all((ROOT / word).exists() for word in arguments if word.startswith("test/"))
        case [program, *_]:
            assert program in OTHER_PROGRAMS


@pytest.mark.parametrize("page", WRITTEN_PAGES)
def test_commands(page, capsys):
    for block in blocks_of(page, "sh"):
        for line in re.split(r"\n|&&", block.text.replace("\\\n", " ")):
            if words := shlex.split(line, comments=True):
                check_command(words)
    for code in inline_code(page):
        if re.match(r"make [a-z]|python -m benchmarks", code):
            check_command(shlex.split(code))
        elif command := re.match(r"spdl-nodes (\w+)", code):  # Often without its arguments.
            with contextlib.suppress(SystemExit):
                _parser().parse_args([command[1], "--help"])
            usage = capsys.readouterr().out
            assert usage and all(option in usage for option in re.findall(r"--[\w-]+", code)), code
    extras = re.findall(r"(?:spdl.nodes|\"\.)\[([a-z0-9,]+)\]", PAGES[page].read_text())
    assert not {name for names in extras for name in names.split(",")} - EXTRAS.keys()


def ours(code):
    """Return the dotted name that `code` starts with, if it is one of the package's."""
    if name := re.match(r"(sn|V|T|media|node)((?:\.\w+)+)", code):
        return ALIASES[name[1]] + name[2]
    name = re.match(r"\.(\w+)\(", code)
    if name and not hasattr(sn.Node, name[1]) and any(hasattr(c, name[1]) for c in OTHER_CLASSES):
        return None
    return name and f"sn.Node.{name[1]}"


def wrong_arguments(code, function):
    try:
        call = ast.parse(f"f{code[code.index('(') :]}".replace(" *,", ""), mode="eval").body
        parameters = inspect.signature(function).parameters
    except (SyntaxError, TypeError, ValueError):
        return []
    if not isinstance(call, ast.Call) or not isinstance(call.func, ast.Name):
        return []
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    return [k.arg for k in call.keywords if k.arg and k.arg not in parameters and not takes_any]


# The migration tables name other libraries' things too, and test/guides checks them.
@pytest.mark.parametrize("page", [page for page in WRITTEN_PAGES if "migration" not in page])
def test_names_in_the_text(page):
    wrong = []
    for code in inline_code(page):
        if name := ours(code):
            try:
                # Looking into these would import Lightning or transformers.
                found = eval(re.sub(r"^sn\.(hf|lightning)\b.*", "None", name), {"sn": sn})
            except AttributeError:
                wrong.append(code)
            else:
                wrong += [f"{code}: {argument}" for argument in wrong_arguments(code, found)]
        elif re.fullmatch(r"[\w/]+/\w+\.(py|pyi|cpp|h)", code):
            wrong += (
                [] if (ROOT / code).exists() or (ROOT / "spdl_nodes" / code).exists() else [code]
            )
    assert not wrong
