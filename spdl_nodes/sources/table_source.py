"""The slices of a rank's row groups, decoded ahead on threads."""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any, Self

from spdl_nodes.engine.chunk import Chunk, Cursor
from spdl_nodes.engine.epoch import Epoch, Failure
from spdl_nodes.engine.errors import release_frames
from spdl_nodes.engine.indices import Indices
from spdl_nodes.engine.run import Run
from spdl_nodes.io import FormatError
from spdl_nodes.nodes.handover import Cursors, Handover, saved_under
from spdl_nodes.nodes.metering import timed
from spdl_nodes.nodes.operation import Operation
from spdl_nodes.nodes.rebatch import Slice
from spdl_nodes.nodes.shard import Shard
from spdl_nodes.nodes.source import IndexedSource
from spdl_nodes.nodes.state import Tie
from spdl_nodes.sources import table_plan
from spdl_nodes.sources.file_feed import FileFeed, ReadAhead
from spdl_nodes.sources.file_format import Record, unreadable
from spdl_nodes.sources.opened_file import Opener
from spdl_nodes.sources.table_groups import RowGroups
from spdl_nodes.sources.table_plan import Span
from spdl_nodes.storage import ObjectChanged

_INTERLEAVED_WHEN_SHUFFLED = 4
_READ_AHEAD_BYTES = 16 << 20
#: How many groups are opened before their turn: more where that hides a server's delay.
_AHEAD_LOCALLY, _AHEAD_REMOTELY = 1, 4

#: For each former world size, how many slices each of its ranks took, or None for all.
Handovers = list[list[int | None]]


class GroupNumbers(IndexedSource[int]):
    """What a later `shuffle` and `shard` are moved onto."""

    _scans = True
    _dataset: RowGroups

    def _arguments(self) -> dict[str, Any]:
        survey = self._dataset.survey
        return {"rows": survey.rows, "files": survey.digest}

    def _label(self) -> str:
        return f"row_groups({self._dataset.outline})"

    def _bind(self, run: Run) -> None:
        self._read = None


class TableSource(Operation[Slice]):
    """It never opens its input, but does to its groups what the input's nodes stand for.

    A shard lays the groups end to end and gives each rank an equal run of the rows, so ranks
    share no more than the groups at the ends of their runs. The cursor counts slices.
    """

    _kind = "read_groups"

    def __init__(
        self,
        groups: RowGroups,
        steps: Callable[[int], int],
        mixes: bool,
        interleave: int | None,
        skips_damage: bool,
    ) -> None:
        """`steps` tells how many items so many rows make; `mixes`, that a shuffle reaches rows."""
        super().__init__(GroupNumbers(groups))
        self._groups, self._steps, self._mixes, self._indexed = groups, steps, mixes, False
        self._interleave, self._skips_damage = interleave, skips_damage
        self._count_varies = groups.is_filtered or skips_damage

    def _on_files(
        self, change: Callable[[Operation[Any]], Operation[Any]], crosses: Callable[[Any], bool]
    ) -> Self:
        changed = self._over(change(self.input))
        if (shard := changed._shard()) is not None:
            shard._shown_tail = changed._tail()
        return changed

    def _length(self) -> None:
        return None

    def _cycle(self) -> int:
        is_mixed = self._mixes and self._kinds["shuffle"]
        return self._interleave or (_INTERLEAVED_WHEN_SHUFFLED if is_mixed else 1)

    def _arguments(self) -> dict[str, Any]:
        reading = {"reader": self._groups.reader, "interleave": self._cycle()}
        dropping = {"tail": "drop"} if self._drops() else {}
        return {**reading, **self._groups.arguments(), **dropping}

    def _label(self) -> str:
        return f"{self._groups.reader}({self._groups.outline})"

    def _tie(self) -> Tie:
        return self._tied_to(Tie.RANK)

    # Its share.

    def _shard(self) -> Shard[Any] | None:
        return next((node for node in self.input._walk() if isinstance(node, Shard)), None)

    def _tail(self) -> str:
        shard = self._shard()
        is_equalled = shard is not None and shard._for_training and not self._count_varies
        return shard._asked_tail if shard is not None and is_equalled else "exact"

    def _drops(self) -> bool:
        return self._tail() == "drop"

    def _is_even(self) -> bool:
        shard = self._shard()
        return shard is None or (self._tail() != "exact" and shard._spans_job is not False)

    def _pads(self, total: int, own: int) -> bool:
        """Whether this rank needs one row again, to take as many steps as the others."""
        most = -(-total // (self._placement() or (0, 1))[1])
        return self._tail() == "pad" and self._steps(own) < self._steps(most)

    def _row_count(self) -> int | None:
        if self._count_varies:
            return None
        total = self._groups.survey.rows
        own = len(table_plan.share_of(total, *(self._placement() or (0, 1)), self._drops()))
        return own + self._pads(total, own)

    def _spans(self, epoch: Epoch, handovers: Handovers) -> tuple[list[Span], Span | None]:
        """Return this rank's rows, and the one to pad them with."""
        nodes = list(self.input._walk())[1:]
        keys = [node._random_key(epoch) for node in nodes if not isinstance(node, Shard)]
        shared = next((at for at, node in enumerate(nodes) if isinstance(node, Shard)), len(nodes))
        spans = [Span(group, 0, group.rows) for group in self._groups.survey.groups]
        for key in keys[:shared]:
            spans = table_plan.shuffled(spans, key)

        def share(rank: int, world_size: int) -> list[Span]:
            rows = table_plan.share_of(
                table_plan.count_rows(spans), rank, world_size, self._drops()
            )
            own = table_plan.within(spans, rows)
            for key in keys[shared:]:
                own = table_plan.shuffled(own, key)
            return own

        for counts in handovers:
            left = []
            for rank, count in enumerate(counts):
                own = share(rank, len(counts))
                left += table_plan.left_after(own, islice(self._turns(own), count))
            spans = [span for span in left if span.start < span.stop]
        own = share(*(self._placement() or (0, 1)))
        if not self._pads(table_plan.count_rows(spans), table_plan.count_rows(own)):
            return own, None
        group, start, _ = (own or spans)[0]
        return own, Span(group, start, start + 1)

    def _turns(self, spans: list[Span]) -> Iterator[tuple[int, int]]:
        return table_plan.turns(spans, self._cycle())

    def _take_over(self, handover: Handover, cursors: Cursors) -> Cursor:
        if handover.is_partial:
            advice = "The rows that are left are divided anew, so load all ranks' states. "
            handover.refuse(self, advice)
        if (shard := self._shard()) is not None:
            shard._check_same_ranks(handover)
        key = f"{self._key}.handovers"
        counts = [None if cursor is None else cursor.get(self._key, 0) for cursor in cursors]
        return {key: [*max(saved_under(key, cursors), key=len, default=[]), counts]}

    # How it runs.

    def _bind(self, run: Run) -> None:
        cycle = self._cycle()
        self._ahead = _AHEAD_LOCALLY if self._groups.is_local else _AHEAD_REMOTELY
        threads = cycle + self._ahead
        self._read_ahead = run.own(ReadAhead(self._label(), threads, threads, _READ_AHEAD_BYTES))

    @timed
    def _stream(self, epoch: Epoch, cursor: Cursor, indices: Indices | None) -> Iterator[Chunk]:
        self._reading_stats(self._label())._is_source = True
        return _Reading(self, epoch).chunks(cursor)


class _Reading:
    """One pass over a rank's spans."""

    def __init__(self, node: TableSource, epoch: Epoch) -> None:
        self._node, self._epoch = node, epoch
        self._stats = node._reading_stats(node._label())
        self._feeds: dict[int, FileFeed[Opener]] = {}
        self._errors: list[Exception] = []

    def chunks(self, cursor: Cursor) -> Iterator[Chunk]:
        node, scope = self._node, self._epoch.scope
        key = f"{node._key}.handovers"
        kept = {key: cursor[key]} if key in cursor else {}
        scope.wakers.add(self._cancel)
        try:
            for place, rows in self._slices(cursor.get(node._key, 0), cursor.get(key, [])):
                yield Chunk([rows], [place], [{**kept, node._key: place + 1}])
                del rows
        finally:
            scope.wakers.discard(self._cancel)
            self._cancel()

    def _cancel(self) -> None:
        for feed in list(self._feeds.values()):
            feed.cancel()

    def _slices(self, taken: int, handovers: Handovers) -> Iterator[tuple[int, Slice]]:
        node, feeds = self._node, self._feeds
        for name, error in () if taken else node._groups.survey.damage:
            self._epoch.failures.append(Failure(node._label(), self._epoch.number, 0, name, error))
        spans, padding = node._spans(self._epoch, handovers)
        order = list(node._turns(spans))
        if padding is not None:
            order.append((len(spans), padding.stop))
            spans.append(padding)
        spans = table_plan.left_after(spans, iter(order[:taken]))
        unopened = ((number, span) for number, span in enumerate(spans) if span.start < span.stop)
        gave_any = bool(taken)
        for place, (number, end) in enumerate(order[taken:], taken):
            for later, span in islice(unopened, node._cycle() + node._ahead - len(feeds)):
                self._open(later, span)
            if (feed := feeds.get(number)) is None:  # Its group has failed.
                continue
            group = spans[number].group
            try:
                record = feed.take()
            except Exception as error:
                self._fail(node._groups.name_of(group), place, error)
                record = None
            if record is None or end == spans[number].stop:
                if record is not None:
                    feed.take()  # Its end, after which it has closed its file.
                del feeds[number]
            if record is not None:
                gave_any, is_padding = True, padding is not None and number == len(spans) - 1
                yield place, Slice(record[0], group.row_bytes, is_padding)
                del record
        if self._errors and not gave_any:
            raise unreadable(node._groups.reader, self._errors)

    def _open(self, number: int, span: Span) -> None:
        opener = Opener()
        records = _records(self._node._groups, span, opener)
        self._feeds[number] = self._node._read_ahead.open(opener, records)
        self._epoch.scope.check()  # A cancel just now has missed this feed.

    def _fail(self, name: str, place: int, error: Exception) -> None:
        """Raise the error that has ended a group, or report it."""
        node = self._node
        error.add_note(f"Raised in stage {node._label()!r}, reading {name}.")
        is_damage = isinstance(error, FormatError | OSError) and type(error) is not ObjectChanged
        if not (node._skips_damage and is_damage):
            raise error from error.__cause__
        release_frames(error)
        self._stats.failures += 1
        self._errors.append(error)
        self._epoch.failures.append(Failure(node._label(), self._epoch.number, place, name, error))


def _records(groups: RowGroups, span: Span, opener: Opener) -> Iterator[Record]:
    for batch in groups.read(span.group, span.group.edges(span.start, span.stop), opener):
        yield batch, batch.get_total_buffer_size(), None
