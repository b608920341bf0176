"""What the formats of text files share: the index, the stream, and skipping bad records."""

import json
import logging
from abc import abstractmethod
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from spdl_nodes.io import FormatError
from spdl_nodes.sources.file_format import (
    Arrays,
    Bundle,
    FileFormat,
    Index,
    Parsed,
    Record,
    RunLayout,
    Skipped,
    Spans,
    naming,
)
from spdl_nodes.sources.opened_file import OpenedFile
from spdl_nodes.sources.text_block import Parser, Prelude, TextBlock
from spdl_nodes.sources.text_encoding import check_encoding
from spdl_nodes.sources.text_scan import Grammar, Head, Kind, Place, Text

_log = logging.getLogger("spdl_nodes")

# The index has an entry for each block, not each record. Storage reads a page to give one line.
_INDEXED_BYTES = 1 << 12
_BUNDLED_BYTES, _ARROW_BYTES = 1 << 16, 1 << 20
# Of further bad records in a file, the index keeps the line and not the cause.
_MOST_MESSAGES = 1000
# For fewer records, NumPy's calls cost more than a loop does.
_NUMPY_FROM = 24

#: A span for each run of adjacent blocks, its first block, and the records' numbers within it.
_Found = tuple[Spans, list[int], Sequence[Sequence[int]]]


class TextFormat(FileFormat):
    has_small_records = True

    def __init__(
        self, encoding: str | None, max_bytes: int | None, on_error: object, **cuts: Any
    ) -> None:
        """`cuts` are the options that decide where records are, or None if left as they are."""
        super().__init__(max_bytes)
        self._encoding, self.skips_records = check_encoding(encoding), on_error == "skip"
        cuts |= {"encoding": self._encoding, "max_bytes": self.max_bytes}
        self._cuts = {name: value for name, value in cuts.items() if value is not None}
        self._has_warned = False

    @abstractmethod
    def prelude(self, head: Head) -> Prelude:
        """Look at a file's start. The result may depend on no option outside `arguments()`.

        Indexes store it, so raise `index_version` whenever its rules change.
        """

    @abstractmethod
    def parser(self, prelude: Prelude, name: str) -> Parser: ...

    def arguments(self) -> dict[str, Any]:
        return dict(self._cuts)

    def scan(self, file: BinaryIO) -> Index:
        head = Head(file, self._encoding)
        prelude = self.prelude(head)
        bad = _BadRecords(self.parser(prelude, "")) if self.skips_records else None
        tables, damage = [np.empty((0, 4), np.int64)], None
        found = head.blocks(prelude.start, prelude.grammar, _INDEXED_BYTES, self.max_bytes)
        try:
            for data, offset, table in found:
                tables.append(table)
                if bad:
                    bad.look_in(data, offset, table)
        except FormatError as error:
            damage = str(error)
        starts, ends, counts, lines = np.concatenate(tables).T
        firsts = np.concatenate([[0], np.cumsum(counts)])
        header = {**vars(prelude), "messages": bad.messages if bad else []}
        arrays = {
            "prelude": np.frombuffer(json.dumps(header).encode(), np.uint8),
            "offsets": np.concatenate([starts, ends[-1:]]),
            "firsts": firsts,
            "lines": lines.copy(),
            "skipped": np.array(bad.places if bad else [], np.int64),
            "skipped_lines": np.array(bad.lines if bad else [], np.int64),
        }
        count = int(firsts[-1]) - len(arrays["skipped"])
        if bad and bad.places and (not count or _ends_at_bad(prelude.grammar)):
            arrays["skipped"] = arrays["skipped_lines"] = np.empty(0, np.int64)
            return Index(bad.places[0], arrays, bad.messages[0])
        return Index(count, arrays, damage)

    def layout(self, arrays: Arrays) -> "TextLayout":
        return TextLayout(self._announced_parser, arrays)

    def records(self, file: OpenedFile, resume: list[int] | None) -> Iterator[Record]:
        for block, offset in self._stream(file, resume, _BUNDLED_BYTES):
            yield _Unparsed(block, offset, self.skips_records), len(block.stored), None

    def blocks(self, file: OpenedFile, resume: list[int] | None) -> Iterator[Record]:
        """Stream `TextBlock`s of about 1 MiB, which are cut alike after a resume."""
        for block, offset in self._stream(file, resume, _ARROW_BYTES):
            yield block, len(block.stored), [offset, block.line, block.numbers[-1] + 1]

    def _stream(
        self, file: OpenedFile, resume: list[int] | None, block_bytes: int
    ) -> Iterator[tuple[TextBlock, int]]:
        """`resume` is a block's offset and line, and how many records to pass from there."""
        text: Text = (head := Head(file.at(0), self._encoding))
        try:
            prelude = self.prelude(head)
            parser = self._announced_parser(prelude, file.name)
        except FormatError as error:
            head.check()
            raise naming(error, file.name) from None
        start, passed = (Place(*resume[:2]), resume[2]) if resume else (prelude.start, 0)
        if start.offset > len(head.data):
            text = Text(file.at(start.offset), start.offset)
        for data, offset, table in text.blocks(start, prelude.grammar, block_bytes, self.max_bytes):
            for first, end, count, line in table.tolist():
                if passed < count:
                    stored = data[first - offset : end - offset]
                    yield TextBlock(parser, stored, line, range(passed, count)), first
                passed = max(passed - count, 0)

    def _announced_parser(self, prelude: Prelude, name: str) -> Parser:
        parser = self.parser(prelude, name)
        if parser.warning and not self._has_warned:
            self._has_warned = True
            _log.warning("%s: %s: %s", self.reader, name, parser.warning)
        return parser


def _ends_at_bad(grammar: Grammar) -> bool:
    """After a stray quote or bracket in a JSON array, nothing shows where an element starts."""
    return grammar.kind == Kind.JSON_ARRAY


class _BadRecords:
    """Finds the records that an index must leave out."""

    def __init__(self, parser: Parser) -> None:
        self._parser, self._good = parser, 0
        #: For each, the number of the next good record.
        self.places: list[int] = []
        self.lines: list[int] = []
        self.messages: list[str] = []

    def look_in(self, data: bytes, offset: int, table: NDArray[np.int64]) -> None:
        for start, end, count, line in table.tolist():
            block = TextBlock(self._parser, data[start - offset : end - offset], line, range(count))
            if block.items() is not None:
                self._good += count
                continue
            for result in block.results():
                if not isinstance(result, FormatError):
                    self._good += 1
                    continue
                message = str(result).removeprefix(": ")
                self.places.append(self._good)
                self.lines.append(int(message.split()[1]))
                if len(self.messages) < _MOST_MESSAGES:
                    self.messages.append(message)


class TextLayout(RunLayout):
    def __init__(self, make_parser: Callable[[Prelude, str], Parser], arrays: Arrays) -> None:
        self._make_parser, self._header = make_parser, json.loads(arrays["prelude"].tobytes())
        # Views give Python's ints, several times faster than NumPy gives its own.
        self._offsets, self._firsts, self._lines, self._skipped, self._skipped_lines = (
            arrays[name].data for name in ("offsets", "firsts", "lines", "skipped", "skipped_lines")
        )

    def attach(self, name: str) -> None:
        header = self._header
        grammar, start = Grammar(*header["grammar"]), Place(*header["start"])
        prelude = Prelude(header["encoding"], grammar, start, header["details"])
        self.parser = self._make_parser(prelude, name)

    def skipped(self) -> Iterator[tuple[int, Exception]]:
        messages = iter(self._header["messages"])
        for place, line in zip(self._skipped, self._skipped_lines, strict=True):
            message = next(messages, f"line {line} is bad too; indexed=False gives each cause")
            yield place, FormatError(f"{self.parser.name}: {message}")

    def locate_run(self, numbers: list[int]) -> tuple[Spans, Callable[[list[bytes]], list[Any]]]:
        if self._skipped:
            numbers = self._stored_numbers(numbers)
        find = self._find_few if len(numbers) < _NUMPY_FROM else self._find_many
        spans, blocks, wanted = find(numbers)

        def make(parts: list[bytes]) -> list[Any]:
            if (items := self.parser.pick(parts, wanted)) is not None:
                return items
            return [
                item
                for part, block, within in zip(parts, blocks, wanted, strict=True)
                for item in TextBlock(self.parser, part, self._lines[block], within).rows()
            ]

        return spans, make

    def _find_few(self, numbers: list[int]) -> _Found:
        offsets, firsts = self._offsets, self._firsts
        spans: list[list[int]] = []
        wanted: list[list[int]] = []
        blocks = []
        block, done, total = -2, 0, len(numbers)
        while done < total:
            earlier, block = block, bisect_right(firsts, numbers[done]) - 1
            if block != earlier + 1:
                first, span = firsts[block], [offsets[block], 0]
                blocks.append(block)
                spans.append(span)
                wanted.append(within := [])
            span[1] = offsets[block + 1] - span[0]
            end = bisect_left(numbers, firsts[block + 1], done + 1)
            if end == done + 1:
                within.append(numbers[done] - first)
            else:
                within += [number - first for number in numbers[done:end]]
            done = end
        return spans, blocks, wanted

    def _find_many(self, numbers: list[int]) -> _Found:
        offsets, firsts = np.asarray(self._offsets), np.asarray(self._firsts)
        records = np.array(numbers, np.int64)
        blocks = firsts.searchsorted(records, "right") - 1
        cuts = (blocks[1:] - blocks[:-1] > 1).nonzero()[0] + 1
        bounds = np.concatenate(([0], cuts, [len(numbers)]))
        starts, stops = bounds[:-1], bounds[1:]
        low, high = blocks[starts], blocks[stops - 1] + 1
        sizes = offsets[high] - offsets[low]
        spans = list(zip(offsets[low].tolist(), sizes.tolist(), strict=True))
        within = tuple((records - firsts[low].repeat(stops - starts)).tolist())
        wanted = [within[start:stop] for start, stop in pairwise(bounds.tolist())]
        return spans, low.tolist(), wanted

    def block(self, start: int, stop: int) -> tuple[Spans, Callable[[list[bytes]], TextBlock]]:
        """Like `locate`, for the records from `start` to `stop`, of which there is at least one."""
        first, last = self._stored_numbers([start, stop - 1])
        low, high = bisect_right(self._firsts, first) - 1, bisect_right(self._firsts, last)
        base, offset = self._firsts[low], self._offsets[low]
        numbers: Sequence[int] = range(first - base, last + 1 - base)
        if len(numbers) != stop - start:
            numbers = [number - base for number in self._stored_numbers(range(start, stop))]
        spans = [(offset, self._offsets[high] - offset)]
        return spans, lambda parts: TextBlock(self.parser, parts[0], self._lines[low], numbers)

    def _stored_numbers(self, numbers: Sequence[int]) -> list[int]:
        """Count the bad records too."""
        return [number + bisect_right(self._skipped, number) for number in numbers]


@dataclass(frozen=True)
class _Unparsed(Bundle):
    block: TextBlock
    offset: int
    skips: bool

    def parse(self) -> Iterator[Parsed | Skipped]:
        block = self.block
        first = block.numbers[0]
        if (items := block.items()) is not None:
            yield self._parsed(items, first)
            return
        items = []
        for number, result in zip(block.numbers, block.results(), strict=True):
            if not isinstance(result, FormatError):
                items.append(result)
                continue
            yield self._parsed(items, first)
            if not self.skips or _ends_at_bad(block.parser.grammar):
                raise result
            yield Skipped(result)
            items, first = [], number + 1
        yield self._parsed(items, first)

    def _parsed(self, items: list[Any], first: int) -> Parsed:
        offset, line = self.offset, self.block.line
        return Parsed(items, lambda at: [offset, line, first + at + 1])
