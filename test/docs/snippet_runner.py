"""Runs snippets as they are written, but small, and on this machine alone.

- Each graph and loader that a snippet makes is pulled from, since building one reads nothing.
- A comment such as `# "label": int64 (64,)` must describe a tensor that its statement gave.
- A `text` block must be what the Python block before it printed, logged or raised. In it, `...`
  stands for anything.
"""

import ast
import contextlib
import copy
import doctest
import io
import itertools
import re
import traceback
from pathlib import Path

import numpy as np
import torch
from made_up_files import make_files

import spdl_nodes as sn

URL = re.compile(r"^\w+://[^/]+/")
CLAIM = re.compile(r'(?:"(\w+)"\]?: )?\b(u?int\d+|b?float\d+|bool) \((\d[^()]*)\)')
STATS_HEADER = re.compile(r"stage +workers ")
MOST = 2


class Shrink(ast.NodeTransformer):
    """Two epochs, workers and shards are enough. It makes the files that the strings name."""

    def __init__(self, server_url):
        self.server_url = server_url

    def visit_Constant(self, node):
        if node.value == "cuda" and not torch.cuda.is_available():
            node.value = "cpu"
        elif isinstance(node.value, str):
            value = re.sub(r"\{(0*)0\.\.\d+\}", r"{\g<1>0..\g<1>1}", node.value)
            make_files(URL.sub("", value))
            node.value = URL.sub(f"{self.server_url}/", value)
        return node

    def visit_keyword(self, node):
        is_count = node.arg in ("workers", "num_workers") and isinstance(node.value, ast.Constant)
        if is_count and isinstance(node.value.value, int):
            node.value.value = min(node.value.value, MOST)
        return self.generic_visit(node)

    def visit_For(self, node):
        if (epochs := ast.unparse(node.iter)).startswith("range("):
            node.iter = expression(f"{epochs}[:{MOST}]", node.iter)
        return self.generic_visit(node)

    def visit_List(self, node):
        node.elts = [
            expression("sn.vision.Resize((8, 8))", each) if ast.unparse(each) == "..." else each
            for each in node.elts
        ]
        return self.generic_visit(node)


def expression(text, place):
    tree = ast.parse(text, mode="eval").body
    for node in ast.walk(tree):
        ast.copy_location(node, place)
    return tree


def pulled(value):
    """Return the first item of a graph or a loader. Anything else is itself."""
    if isinstance(value, sn.Node):
        with copy.copy(value) as twin:
            return next(twin)
    if isinstance(value, torch.utils.data.DataLoader):
        return next(iter(value))
    return value


def tensors_in(value, key=""):
    if isinstance(value, torch.Tensor | np.ndarray):
        yield key, str(value.dtype).removeprefix("torch."), tuple(value.shape)
    elif isinstance(value, dict):
        for name, member in value.items():
            yield from tensors_in(member, name)
    elif isinstance(value, list | tuple):
        for member in value:
            yield from tensors_in(member, key)


def check_claims(comments, values):
    found = set(tensors_in(values))
    for key, dtype, sides in CLAIM.findall(comments):
        sides = sides.replace(",", " ").split()
        assert any(
            key in ("", its_key)
            and (dtype, len(sides)) == (its_dtype, len(shape))
            and all(not a.isdigit() or int(a) == b for a, b in zip(sides, shape, strict=True))
            for its_key, its_dtype, shape in found
        ), f"a comment says {key} {dtype} {sides}, but the statement gave {found}"


def without_timings(stats):
    """The figures in a table of statistics vary, and so may its last line, the verdict."""
    return re.sub(r" [\d.,]+(%| [mun]?s\b)?", " ", stats.strip().rpartition("\n")[0])


class Session:
    """One namespace, in the current folder, which is also served at `server_url`."""

    def __init__(self, names, server_url, caplog):
        self.names, self._shrink, self._caplog = names, Shrink(server_url), caplog

    def run_page(self, blocks):
        for block, after in itertools.pairwise([*blocks, None]):
            if block.language == "python":
                self.run(block, after.text if after and after.language == "text" else None)

    def run(self, block, shown=None):
        self._caplog.clear()
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            try:
                self._execute(block)
            except Exception as error:
                if not re.match(rf"[\w.]*{type(error).__name__}: ", shown or ""):
                    error.add_note(f"In the snippet at {block}.")
                    raise
                print(*traceback.format_exception_only(error), sep="")
        if shown is not None:
            output = "\n".join([*self._caplog.messages, printed.getvalue()])
            output = output.replace(f"{Path.cwd()}/", "").strip()
            if STATS_HEADER.match(shown):
                shown, output = without_timings(shown), without_timings(output)
            flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
            assert doctest.OutputChecker().check_output(shown.strip(), output, flags), output

    def _execute(self, block):
        source = "\n" * (block.line - 1) + block.text
        lines = source.splitlines()
        for statement in self._shrink.visit(ast.parse(source)).body:
            before = dict(self.names)
            if isinstance(statement, ast.Expr):
                code = compile(ast.Expression(statement.value), str(block.path), "eval")
                values = [eval(code, self.names)]
            else:
                exec(compile(ast.Module([statement], []), str(block.path), "exec"), self.names)
                values = []
            values += [value for name, value in self.names.items() if before.get(name) is not value]
            own_lines = lines[statement.lineno - 1 : statement.end_lineno]
            comments = "\n".join(line.partition("  # ")[2] for line in own_lines)
            check_claims(comments, [pulled(value) for value in values])

    def close(self):
        for value in self.names.values():
            if isinstance(value, sn.Node | sn.DataLoader):
                value.close()
        self.names.clear()
