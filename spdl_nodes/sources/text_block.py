"""Turns the records of a block of text into items, and says on which line a bad one is."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from spdl_nodes.io import FormatError
from spdl_nodes.io import _native_text as native
from spdl_nodes.sources.text_encoding import undecodable
from spdl_nodes.sources.text_scan import Grammar, Place, count_line_ends


@dataclass(frozen=True)
class Prelude:
    """What a file's start says about its records. An index stores it as JSON."""

    encoding: str
    grammar: Grammar
    #: Where the records start.
    start: Place
    #: Whatever else the format's parser needs.
    details: dict[str, Any] = field(default_factory=dict)


class BadRecord(Exception):
    """Its `problem` continues "line 7 ...". The fault is `lines` below the record's first line."""

    def __init__(self, problem: str, lines: int = 0) -> None:
        self.problem, self.lines = problem, lines


class Parser(ABC):
    """Makes the items of one file. Many threads call it at once."""

    #: Whether Arrow's parser, with its defaults, reads the file's notation as this one does.
    is_plain = True
    #: Something that the user should know about how the file is read.
    warning: str | None = None

    def __init__(self, prelude: Prelude, name: str) -> None:
        self.grammar, self.encoding, self.name = prelude.grammar, prelude.encoding, name

    @abstractmethod
    def parse(self, texts: list[str]) -> list[Any]:
        """Return an item for each record, or raise `BadRecord`."""

    def pick(self, parts: Sequence[bytes], wanted: Sequence[Sequence[int]]) -> list[Any] | None:
        """Return the items with these numbers in each block, or None if any is bad."""
        try:
            return self.parse(native.pick_texts(parts, wanted, self.grammar, self.encoding))
        except (BadRecord, UnicodeDecodeError):
            return None


@dataclass(frozen=True)
class TextBlock:
    """Some of the records in `stored`, which starts on line `line` of its file."""

    parser: Any
    stored: bytes
    line: int
    #: Their numbers among the records in `stored`, ascending.
    numbers: Sequence[int]

    @property
    def count(self) -> int:
        return len(self.numbers)

    @property
    def data(self) -> bytes:
        """The records in UTF-8, each with an LF. It means nothing unless the block `is_plain`."""
        return self._joined[0]

    @property
    def is_plain(self) -> bool:
        """Whether Arrow's parser may be given `data`."""
        return bool(self.parser.is_plain) and self._joined[1]

    def rows(self) -> list[Any]:
        """Return the items, or raise the first record's error."""
        items, errors = self.outcomes()
        if errors:
            raise errors[0]
        return items

    def outcomes(self) -> tuple[list[Any], list[FormatError]]:
        """Return the good records' items, and the errors of the others."""
        if (items := self.items()) is not None:
            return items, []
        results = list(self.results())
        errors = [result for result in results if isinstance(result, FormatError)]
        return [result for result in results if not isinstance(result, FormatError)], errors

    def items(self) -> list[Any] | None:
        """Return the items, or None if any record is bad."""
        return self.parser.pick([self.stored], [self.numbers])  # type: ignore[no-any-return]

    def results(self) -> Iterator[Any]:
        """Give each record's item or `FormatError`. This is the slow way, which knows the lines."""
        parser = self.parser
        table = native.split_blocks(self.stored, parser.grammar, 1, 1, sys.maxsize)[0]
        records = np.frombuffer(table, np.int64).reshape(-1, 4).tolist()
        for number in self.numbers:
            start, end, _, lines = records[number]
            try:
                yield _parse_one(parser, self.stored[start:end])
            except BadRecord as bad:
                line = self.line + lines + bad.lines
                yield FormatError(f"{parser.name}: line {line} {bad.problem}")

    @cached_property
    def _joined(self) -> tuple[bytes, bool]:
        parser, numbers = self.parser, self.numbers
        try:
            if parser.encoding == "utf-8" and isinstance(numbers, range):
                span = numbers.start, numbers.stop
                data, is_regular = native.join_records(self.stored, parser.grammar, *span)
                if not data.isascii():
                    data.decode()
            else:
                texts = native.pick_texts([self.stored], [numbers], parser.grammar, parser.encoding)
                data, grammar = "\n".join(texts).encode(), parser.grammar._replace(unit=1)
                data, is_regular = native.join_records(data, grammar, 0, len(texts))
        except UnicodeError:
            return b"", False
        # Arrow would drop this character as a byte-order mark.
        return data, is_regular and not data.startswith("\ufeff".encode())


def _parse_one(parser: Parser, stored: bytes) -> Any:
    try:
        texts = native.pick_texts([stored], [[0]], parser.grammar, parser.encoding)
    except UnicodeDecodeError as error:
        lines = count_line_ends(stored[: error.start].decode(parser.encoding, "replace"))
        raise BadRecord(undecodable(error, parser.encoding), lines) from None
    return parser.parse(texts)[0]


def quoted(text: str, most: int = 60) -> str:
    """Return the start of `text`, for a message."""
    return repr(text) if len(text) <= most else f"{text[:most]!r}..."
