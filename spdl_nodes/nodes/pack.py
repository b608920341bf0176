"""`pack`: documents into rows of one length."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from spdl_nodes.engine.chunk import Cursor, Entry, Mark, marked
from spdl_nodes.engine.errors import StateMismatch, one_of, whole_number
from spdl_nodes.engine.indices import ENDLESS
from spdl_nodes.engine.notes import call_user
from spdl_nodes.nodes.handover import Cursors, Handover, saved_under
from spdl_nodes.nodes.holding import Holding
from spdl_nodes.nodes.node import Node
from spdl_nodes.nodes.pack_fit import fit
from spdl_nodes.nodes.pack_rows import Layout, Piece
from spdl_nodes.nodes.windowed import by_windows

# "fit" tries this many rows' worth of documents, and doubles that until they fit so well.
_FIRST_WINDOW = 128
_GOOD_FILL = 0.99


class Pack(Holding[dict[str, torch.Tensor]]):
    """Its entry is the count of rows given, and how far it is past the input's cursor.

    That is in tokens of the next document for "split", and in rows of the next window for "fit".
    """

    _kind = "pack"
    _divisible = True

    def __init__(
        self,
        node: Node[Any],
        layout: Layout,
        mode: str,
        drop_last: bool,
        buffer: int,
        too_long: str,
    ) -> None:
        super().__init__(node)
        one_of("mode", mode, ("split", "fit"))
        one_of("too_long", too_long, ("split", "raise"))
        if drop_last and mode == "fit":
            raise ValueError("drop_last is for mode='split'; under 'fit' any row may have padding")
        self._layout, self._mode, self._drop_last = layout, mode, drop_last
        self._buffer, self._too_long = whole_number("buffer", buffer, least=1), too_long

    def _arguments(self) -> dict[str, Any]:
        window = {"buffer": self._buffer} if self._mode == "fit" else {}
        return {
            "length": self._layout.length,
            "mode": self._mode,
            "eos": self._layout.eos,
            **window,
        }

    def _length(self) -> int | None:
        return ENDLESS if self.input._is_endless() else None

    def _entries(self, stream: Iterator[Entry], cursor: Cursor) -> Iterator[Entry]:
        count, past = cursor.get(self._key, (0, 0))
        read = partial(self._document, [])
        documents = ((call_user(self._kind, at, read, item), at, mark) for item, at, mark in stream)
        if self._mode == "split":
            rows = self._split(documents, cursor, past)
        else:
            windows = iter(partial(_Fitting, self._layout.length, self._buffer), None)
            rows = by_windows(documents, windows, cursor, past)
        positions = self._renumbered(0, ENDLESS)
        for number, (pieces, mark, past) in enumerate(rows, count):
            row = self._layout.row(pieces)
            yield row, positions[number], marked(mark, self._key, [number + 1, past])

    def _document(self, first_names: list[str], item: Any) -> Piece:
        document, length = self._layout.document(item), self._layout.length
        if not first_names:
            first_names += document.columns
        if list(document.columns) != first_names:
            raise ValueError(
                f"this document has the fields {list(document.columns)}, and those before it had "
                f"{first_names}; give all documents the same"
            )
        if document.size > length and self._too_long == "raise":
            raise ValueError(
                f"a document of {document.size} tokens does not fit a row of {length}. Filter or "
                "shorten such documents, or pass too_long='split' to cut them into several rows."
            )
        return document

    def _split(
        self, documents: Iterator[Entry], cursor: Cursor, start: int
    ) -> Iterator[tuple[list[Piece], Mark, int]]:
        before: Mark = lambda: cursor  # noqa: E731
        pieces: list[Piece] = []
        room = self._layout.length
        for (columns, _, size), _, after in documents:
            if start and start >= size:
                raise StateMismatch(
                    f"the state is at token {start} of a document that now has {size}, so the data "
                    "or its tokenising has changed; start the epoch again with set_epoch()"
                )
            while size - start >= room:
                pieces.append(Piece(columns, start, start + room))
                start += room
                yield (pieces, before, start) if start < size else (pieces, after, 0)
                pieces, room = [], self._layout.length
            if start < size:
                pieces.append(Piece(columns, start, size))
                room -= size - start
            before, start = after, 0
        if pieces and not self._drop_last:
            yield pieces, before, 0

    def _take_over(self, handover: Handover, cursors: Cursors) -> Cursor:
        saved = list(saved_under(self._key, cursors))
        unit = self._layout.length if self._mode == "split" else 1
        handover.repeats(sum(-(-past // unit) for _, past in saved), self)
        count = handover.renumbered([count for count, _ in saved], cursors)
        return {**self.input._hand_over(handover, cursors), self._key: [count, 0]}


class _Fitting:
    """A window of documents, which grows until they fit well or it has `most_rows` rows' worth."""

    def __init__(self, length: int, most_rows: int) -> None:
        self._length, self._most_rows = length, most_rows
        self._rows, self._tokens = min(_FIRST_WINDOW, most_rows), 0
        self._pieces: list[Piece] = []
        self._bins: list[list[int]] | None = None

    def add(self, item: Piece, position: Any) -> bool:
        columns, _, size = item
        starts = range(0, size, self._length)
        self._pieces += [Piece(columns, at, min(at + self._length, size)) for at in starts]
        self._tokens += size
        if self._tokens < self._rows * self._length:
            return False
        bins = self._fit()
        if self._rows >= self._most_rows or self._tokens >= _GOOD_FILL * len(bins) * self._length:
            self._bins = bins
            return True
        self._rows = min(2 * self._rows, self._most_rows)
        return False

    def outputs(self) -> list[list[Piece]]:
        return [[self._pieces[index] for index in each] for each in self._bins or self._fit()]

    def _fit(self) -> list[list[int]]:
        return fit([piece.size for piece in self._pieces], self._length)
