"""Cuts a text file into blocks of whole records, with the scanner of csrc/text."""

import sys
from collections.abc import Iterator
from enum import IntEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from spdl_nodes.io import FormatError
from spdl_nodes.io import _native_text as native
from spdl_nodes.io._compression import MAX_INFLATED_BYTES, Readable
from spdl_nodes.sources.text_encoding import encoding_of, unit_of

_FIRST_BYTES, _READ_BYTES = 1 << 12, 1 << 19
_SAMPLE_BYTES, _MOST_SAMPLE_BYTES = 1 << 16, 1 << 24
_MORE, _END, _DAMAGE = range(3)
_TOO_LONG, _UNCLOSED = 1, 2


class Kind(IntEnum):
    LINES, PARAGRAPHS, CSV, JSON_ARRAY, WHOLE = range(5)


class Grammar(NamedTuple):
    """What ends a record. csrc/text/records.h explains the fields."""

    kind: int
    unit: int = 1
    is_big_endian: bool = False
    skips_blank: bool = False
    delimiter: int = ord(",")
    quote: int = ord('"')
    skips_spaces: bool = False


class Place(NamedTuple):
    """An offset in bytes, and the number of its line, from 1."""

    offset: int
    line: int


class Sampled(NamedTuple):
    """One of a file's first records."""

    text: str
    start: Place
    #: Where the line after it starts.
    end: Place


class Text:
    """A file's bytes from where it stands. An error in reading follows the bytes before it."""

    def __init__(self, file: Readable, offset: int = 0) -> None:
        #: What has been read and not yet given up, and its offset in the file.
        self.data, self._offset = b"", offset
        self._file, self._sequel = file, _MORE
        self._error: Exception | None = None

    @property
    def is_whole(self) -> bool:
        return self._sequel == _END

    def extend(self, size: int) -> bool:
        """Read up to `size` more bytes, and return whether there may have been any."""
        if self._sequel != _MORE:
            return False
        parts = [self.data] if self.data else []
        try:
            while size > 0 and (part := self._file.read(size)):
                parts.append(part)
                size -= len(part)
            if size > 0:
                self._sequel = _END
        except (FormatError, OSError) as error:
            self._sequel, self._error = _DAMAGE, error
        self.data = b"".join(parts)
        return True

    def check(self) -> None:
        """Raise the error that has ended the reading, if one has."""
        if self._error is not None:
            raise self._error

    def blocks(
        self, start: Place, grammar: Grammar, block_bytes: int, max_bytes: int | None
    ) -> Iterator[tuple[bytes, int, NDArray[np.int64]]]:
        """Give bytes, their offset, and the `(offset, end, count, line)` of the blocks in them."""
        (offset, line), longest = start, MAX_INFLATED_BYTES if max_bytes is None else max_bytes
        while True:
            self.data, self._offset = self.data[offset - self._offset :], offset
            # Growing by what is held keeps the scanning of one long record linear.
            self.extend(max(_READ_BYTES, 2 * block_bytes, len(self.data)))
            table, used, lines, stop = native.split_blocks(
                self.data, grammar, self._sequel, block_bytes, min(longest, sys.maxsize)
            )
            if table:
                blocks = np.frombuffer(table, np.int64).reshape(-1, 4)
                yield self.data, offset, blocks + np.array([offset, offset, 0, line])
            offset, line = offset + used, line + lines
            if stop == _TOO_LONG:
                cause = ", or a quote is never closed" if grammar.kind == Kind.CSV else ""
                raise FormatError(
                    f"line {line} starts a record of more than {longest} bytes{cause}; if that is "
                    "intended, raise max_bytes"
                )
            if stop == _UNCLOSED:
                raise FormatError(
                    f"line {line} is not JSON: the file ends before its array does, so it is cut "
                    "off or lacks a quote or a bracket; fetch or write it again"
                )
            if self._sequel != _MORE:
                return self.check()


class Head(Text):
    """The start of a file, from which its dialect is told."""

    def __init__(self, file: Readable, encoding: str | None) -> None:
        super().__init__(file)
        self.extend(_FIRST_BYTES)
        self.encoding, mark = encoding_of(self.data, encoding)
        #: Where the text starts, after any byte-order mark.
        self.start = Place(mark, 1)

    def grammar(self, kind: Kind, **rules: int) -> Grammar:
        grammar = Grammar(int(kind), unit_of(self.encoding), self.encoding.endswith("-be"))
        return grammar._replace(**rules)  # type: ignore[arg-type]

    def sample(self, start: Place, grammar: Grammar, most: int, least: int = 3) -> list[Sampled]:
        """Return the first records, with U+FFFD for what cannot be decoded.

        They are those in the first 64 KiB, or `least` if that many lie in the first 16 MiB.
        """
        self.extend(_SAMPLE_BYTES - len(self.data) + start.offset)
        while True:
            blocks = self._records(start, grammar)[:most].tolist()
            has_enough = len(blocks) >= min(least, most) or len(self.data) >= _MOST_SAMPLE_BYTES
            if has_enough or not self.extend(len(self.data)):
                break
        if not blocks:
            self.check()
        return [self._sampled(start, *block) for block in blocks]

    def last(self, start: Place, grammar: Grammar) -> Sampled:
        """Return the last record that has been read. One must begin at `start`."""
        return self._sampled(start, *self._records(start, grammar)[-1].tolist())

    def _records(self, start: Place, grammar: Grammar) -> NDArray[np.int64]:
        data = self.data[start.offset :]
        table = native.split_blocks(data, grammar, self._sequel, 1, sys.maxsize)[0]
        return np.frombuffer(table, np.int64).reshape(-1, 4)

    def _sampled(self, start: Place, first: int, end: int, _: int, lines: int) -> Sampled:
        first, end, line = start.offset + first, start.offset + end, start.line + lines
        text = self.data[first:end].decode(self.encoding, "replace")
        after = Place(end, line + count_line_ends(text))
        return Sampled(text.removesuffix("\n").removesuffix("\r"), Place(first, line), after)


def count_line_ends(text: str) -> int:
    return text.count("\n") + text.count("\r") - text.count("\r\n")
