"""The records of files that are read from start to end, several at a time. It knows no format."""

import logging
import re
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from typing import Any

from spdl_nodes.engine.chunk import MAX_CHUNK, Chunk, Cursor, Entry, Lazy, Mark, chunked, entries
from spdl_nodes.engine.epoch import Epoch, Failure
from spdl_nodes.engine.errors import StateMismatch, release_frames
from spdl_nodes.engine.indices import Indices
from spdl_nodes.engine.run import Run
from spdl_nodes.engine.seeds import child_position
from spdl_nodes.io import FormatError
from spdl_nodes.nodes.handover import Cursors, Handover, saved_under
from spdl_nodes.nodes.metering import timed
from spdl_nodes.nodes.operation import Operation
from spdl_nodes.nodes.source import IndexedSource
from spdl_nodes.nodes.state import Tie
from spdl_nodes.sources.bundles import Unbundled, gathered
from spdl_nodes.sources.file_feed import FileFeed, ReadAhead
from spdl_nodes.sources.file_format import FileFormat, Skipped, naming, unreadable
from spdl_nodes.sources.file_places import FilePlace, MetFile, Progress, cursor_of
from spdl_nodes.sources.file_set import FileSet
from spdl_nodes.sources.opened_file import OpenedFile
from spdl_nodes.storage import DownloadError, ObjectChanged, is_url

_log = logging.getLogger("spdl_nodes")

_INTERLEAVED_WHEN_SHUFFLED = 8


class FileNumbers(IndexedSource[int]):
    """What a later `shuffle` and `shard` are moved onto."""

    _scans = True

    def __init__(self, files: FileSet) -> None:
        super().__init__(files)

    def _arguments(self) -> dict[str, Any]:
        return {"length": self._length(), "files": self._dataset.digest}

    def _label(self) -> str:
        return f"files({self._dataset.outline})"

    def _bind(self, run: Run) -> None:
        self._is_plain, self._read = True, None


class FileStream(Operation[Any]):
    """Its cursor is the input's before the oldest open file, and the progress of those after it."""

    _kind = "read_files"
    _streams_files = _expands = _count_varies = True

    def __init__(
        self, files: FileSet, file_format: FileFormat, interleave: int | None, skips_damage: bool
    ) -> None:
        super().__init__(FileNumbers(files))
        self._files, self._format, self._indexed = files, file_format, False
        self._interleave, self._skips_damage = interleave, skips_damage

    def _length(self) -> None:
        return None

    def _cycle(self) -> int:
        is_shuffled = any(node._draws for node in self.input._walk())
        return self._interleave or (_INTERLEAVED_WHEN_SHUFFLED if is_shuffled else 1)

    def _arguments(self) -> dict[str, Any]:
        reading = {"reader": self._format.reader, "interleave": self._cycle()}
        return {**reading, **self._format.arguments()}

    def _label(self) -> str:
        return f"{self._format.reader}({self._files.outline})"

    def _tie(self) -> Tie:
        return self._tied_to(Tie.RANK)

    def _bind(self, run: Run) -> None:
        cycle = self._cycle()
        #: How many files are opened before their turn, to hide the wait for their first bytes.
        self._ahead = max(cycle, 2)
        self._read_ahead = run.own(ReadAhead(self._label(), cycle, cycle + self._ahead))
        #: Feeds from the start of the next epoch's first files, by number.
        self._early: dict[int, FileFeed[OpenedFile]] = {}

    def _feed(self, number: int, saved: list[Any] | None) -> FileFeed[OpenedFile]:
        _, resume, *known = saved or (0, None)
        location = self._files.locations[number]
        opened = OpenedFile(location, self._format.compression, tuple(known) or None)
        return self._read_ahead.open(opened, self._format.records(opened, resume))

    def _first_of_next(self, epoch: Epoch) -> Iterator[int]:
        """Yield the files that a `prefetch` is going to ask for after this epoch."""
        if epoch.runs_on and not epoch.passes:
            following = Epoch(epoch.number + 1, scope=epoch.scope)
            numbers = entries(self.input._open(following, {}))
            for number, _, _ in islice(numbers, self._cycle() + self._ahead):
                yield number

    @timed
    def _stream(self, epoch: Epoch, cursor: Cursor, indices: Indices | None) -> Iterator[Chunk]:
        numbers = entries(self.input._open(epoch.in_order(), cursor))
        gather = gathered if self._format.has_small_records else chunked
        return gather(_Reading(self, epoch, cursor).entries(numbers))

    def _positions_hold(self, handover: Handover) -> bool:
        return True

    def _take_over(self, handover: Handover, cursors: Cursors) -> Cursor:
        progress: Progress = {}
        for saved in saved_under(self._key, cursors):
            for number, place in [*saved["inherited"], *saved["files"]]:
                known = progress.get(number, [0])
                if known is not None and (place is None or place[0] > known[0]):
                    progress[number] = place
        inherited = [[number, place] for number, place in sorted(progress.items())]
        entry = {"turns": [], "files": [], "inherited": inherited}
        return {**self.input._hand_over(handover, cursors), self._key: entry}


class _Reading:
    """One pass over a rank's files."""

    def __init__(self, node: FileStream, epoch: Epoch, cursor: Cursor) -> None:
        self._node, self._epoch, self._start = node, epoch, cursor
        self._saved = cursor.get(node._key, {"turns": [], "files": [], "inherited": []})
        self._progress: Progress = dict([*self._saved["inherited"], *self._saved["files"]])
        self._stats = node._reading_stats(node._label())
        self._met: list[int] = []
        self._feeds: dict[MetFile, FileFeed[OpenedFile]] = {}
        self._unbundled: dict[MetFile, Unbundled] = {}
        self._errors: deque[Exception] = deque(maxlen=10)

    def entries(self, numbers: Iterator[Entry]) -> Iterator[Any]:
        """Give entries and, of small records, whole chunks too."""
        scope = self._epoch.scope
        scope.wakers.add(self._cancel)
        try:
            yield from self._interleaved(self._unfinished(numbers))
        finally:
            scope.wakers.discard(self._cancel)
            self._cancel()

    def _cancel(self) -> None:
        for feed in list(self._feeds.values()):
            feed.cancel()

    def _unfinished(self, numbers: Iterator[Entry]) -> Iterator[MetFile]:
        before: Mark = self._start.copy
        for number, _, after in numbers:
            self._met.append(number)
            if self._progress.get(number, ()) is not None:
                origin, saved = child_position(number, 0), self._progress.get(number)
                yield MetFile(number, len(self._met) - 1, before, origin, saved)
            before = after

    def _interleaved(self, files: Iterator[MetFile]) -> Iterator[Any]:
        node, feeds, unbundled = self._node, self._feeds, self._unbundled
        cycle, turns, inherited = node._cycle(), self._saved["turns"], self._saved["inherited"]
        first = list(islice(files, len(turns) or cycle))
        if turns:
            first.sort(key=lambda file: turns.index(file.number))
        later = list(islice(files, node._ahead))
        for number in node._early.keys() - {f.number for f in first + later if not f.saved}:
            node._early.pop(number).cancel()
        places, waiting = deque(map(self._open, first)), deque(map(self._open, later))
        upcoming = node._first_of_next(self._epoch)
        # A state's newest file may be a finished one, after all that are open.
        listed = {number for number, _ in self._saved["files"]} | {file.number for file in first}
        newest = max((at for at, number in enumerate(self._met) if number in listed), default=0)
        gave_any = bool(self._progress)
        while places:
            if unbundled and (count := min(unbundled[place.file].ready for place in places)):
                cursor = partial(
                    cursor_of, node._key, met=self._met, newest=newest, inherited=inherited
                )
                yield self._rounds(places, min(count, MAX_CHUNK // len(places) + 1), cursor)
                continue
            file, delivered, _, _ = place = places.popleft()
            feed = feeds[file]
            try:
                record = unbundled.get(file, feed).take()
            except Exception as error:
                self._fail(file, delivered, error)
                record = None
            if record is None:
                del feeds[file]
                unbundled.pop(file, None)
                if waiting:  # The next file takes the turn of the one that has ended.
                    places.appendleft(place := waiting.popleft())
                    newest = place.file.ordinal
                if (following := next(files, None)) is not None:
                    waiting.append(self._open(following))
                elif (early := next(upcoming, None)) is not None and early not in node._early:
                    node._early[early] = node._feed(early, None)
                continue
            if type(record[0]) is Skipped:
                self._fail(file, delivered, record[0].error, ends_file=False)
                places.appendleft(place)
                continue
            gave_any = True
            places.append(FilePlace(file, delivered + 1, record[2], feed.file.known))
            mark = partial(cursor_of, node._key, tuple(places), self._met, newest, inherited)
            yield record[0], file.origin + delivered, mark
        if self._errors and not gave_any:
            raise unreadable(node._format.reader, list(self._errors))
        if self._met and not gave_any:
            self._explain_emptiness()

    def _rounds(self, places: deque[FilePlace], count: int, cursor: Callable[..., Cursor]) -> Chunk:
        """Take `count` records of each open file, in the order that single turns would give."""
        before, width = tuple(places), len(places)
        items, positions, resumes = [None] * (count * width), [0] * (count * width), []
        for turn, (file, delivered, _, _) in enumerate(before):
            items[turn::width], resume_after = self._unbundled[file].take_many(count)
            positions[turn::width] = range(file.origin + delivered, file.origin + delivered + count)
            resumes.append((resume_after, self._feeds[file].file.known))

        def after(turn: int, taken: int) -> FilePlace:
            place, (resume_after, known) = before[turn], resumes[turn]
            if not taken:
                return place
            return FilePlace(place.file, place.delivered + taken, resume_after(taken - 1), known)

        def places_after(offset: int) -> tuple[FilePlace, ...]:
            turns = range(offset + 1, offset + 1 + width)
            return tuple(after(turn % width, turn // width) for turn in turns)

        places.clear()
        places.extend(places_after(len(items) - 1))
        return Chunk(items, positions, Lazy(lambda at: cursor(places_after(at)), range(len(items))))

    def _explain_emptiness(self) -> None:
        locations = self._node._files.locations
        if error := self._node._format.nothing_chosen([locations[n].name for n in self._met]):
            if len(set(self._met)) == len(locations):
                raise error
            _log.warning("%s gives this rank nothing: %s", self._node._label(), error)

    def _open(self, file: MetFile) -> FilePlace:
        early = None if file.saved else self._node._early.pop(file.number, None)
        self._feeds[file] = early or self._node._feed(file.number, file.saved)
        if self._node._format.has_small_records:
            self._unbundled[file] = Unbundled(self._feeds[file])
        self._epoch.scope.check()  # A cancel just now has missed this feed.
        delivered, resume, *known = file.saved or (0, None)
        return FilePlace(file, delivered, resume, tuple(known) or None)

    def _fail(
        self, file: MetFile, delivered: int, raised: Exception, ends_file: bool = True
    ) -> None:
        """Raise the error of a file or of one record, or report it."""
        node = self._node
        name = node._files.locations[file.number].name
        if isinstance(raised, ObjectChanged) and file.saved and delivered == file.saved[0]:
            raise StateMismatch(
                f"the state was saved in the middle of {name}, which was then another file; "
                f"restore it, or start afresh with set_epoch({self._epoch.number})"
            ) from raised
        known = self._feeds[file].file.known
        is_unchecked = bool(known and known[1]) and not node._format.checks_records
        # What a parser of text has named is a fault of the text, not of its storage.
        if ends_file and not str(raised).startswith(f"{name}: "):
            raised = _with_hint(raised, name, delivered, is_unchecked)
        error = naming(raised, name)
        error.add_note(f"Raised in stage {node._label()!r}, after {delivered} records of {name}.")
        if not (node._skips_damage and isinstance(error, FormatError | OSError)):
            raise error from error.__cause__
        release_frames(error)
        self._stats.failures += 1
        self._errors.append(error)
        failure = Failure(node._label(), self._epoch.number, file.origin + delivered, name, error)
        self._epoch.failures.append(failure)


def _with_hint(error: Exception, name: str, delivered: int, is_unchecked: bool) -> Exception:
    """Hints go in the message, since the log of a skipped file shows no notes."""
    if type(error) not in (FormatError, FileNotFoundError, DownloadError):
        return error
    if delivered and is_unchecked and isinstance(error, FormatError):
        hint = (
            f"The {delivered} records that it has given may be corrupt too: compressed data is "
            "checked only after it has been read"
        )
    elif not delivered and is_url(name) and re.search(r"/[^./?]*\Z", name):
        hint = f"If it is a folder, name its files, as in '{name.removesuffix('/')}/*.tar'"
    else:
        return error
    hinted = type(error)(f"{str(error).removesuffix('.')}. {hint}")
    return hinted.with_traceback(error.__traceback__)
