"""`read_lines`."""

from typing import Any, Unpack

from spdl_nodes.nodes.node import Node
from spdl_nodes.sources.reader import ReaderOptions, read_files
from spdl_nodes.sources.text_block import Parser, Prelude
from spdl_nodes.sources.text_format import TextFormat
from spdl_nodes.sources.text_scan import Head, Kind
from spdl_nodes.storage import Paths


def read_lines(
    paths: Paths,
    *,
    paragraphs: bool = False,
    skip_blank: bool = False,
    encoding: str | None = None,
    max_bytes: int | None = None,
    **options: Unpack[ReaderOptions],
) -> Node[str]:
    """Give each line of text files, without its line end, which is LF, CRLF or CR.

    Local, uncompressed files are indexed, so that `.shuffle()` draws from all their lines, and
    others stream. See docs/text_files.md.

        sn.read_lines("corpus/*.txt", skip_blank=True).shuffle(seed=0).shard()

    Args:
        paths: A path, URL, glob or brace pattern, or a list of them.
        paragraphs: Give the runs of lines between blank lines instead, joined by LF.
        skip_blank: Leave out lines that are empty or hold only spaces and tabs.
        encoding: For files without a byte-order mark; by default UTF-8.
        max_bytes: The most that one record may have; by default 1 GiB.
        options: Those of every reader: `indexed`, `on_error`, `interleave`, `storage_options`,
            `retries`, `cache_dir` and `cache_bytes`. See docs/readers.md.
    """
    cuts = {"paragraphs": bool(paragraphs) or None, "skip_blank": bool(skip_blank) or None}
    lines = LinesFormat(encoding, max_bytes, options.get("on_error"), **cuts)
    return read_files(paths, lines, **options)


class LinesFormat(TextFormat):
    reader = "read_lines"

    def prelude(self, head: Head) -> Prelude:
        kind = Kind.PARAGRAPHS if "paragraphs" in self._cuts else Kind.LINES
        grammar = head.grammar(kind, skips_blank="skip_blank" in self._cuts)
        return Prelude(head.encoding, grammar, head.start)

    def parser(self, prelude: Prelude, name: str) -> Parser:
        return _LinesParser(prelude, name)


class _LinesParser(Parser):
    def parse(self, texts: list[str]) -> list[Any]:
        if self.grammar.kind == Kind.LINES:
            return texts
        return [t.replace("\r\n", "\n").replace("\r", "\n") if "\r" in t else t for t in texts]
