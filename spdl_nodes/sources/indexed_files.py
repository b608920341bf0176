"""The records of local files, as one sequence. It knows no format, and does not import torch."""

import logging
import os
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from hashlib import blake2b
from itertools import accumulate
from typing import Any

from spdl_nodes.engine.readers import Read
from spdl_nodes.io import FormatError
from spdl_nodes.io._native_ranges import read_ranges
from spdl_nodes.sources.file_format import Arrays, FileFormat, Layout, Spans, naming, unreadable
from spdl_nodes.sources.file_set import side_by_side
from spdl_nodes.sources.index_cache import Busy, IndexCache, stamp_of
from spdl_nodes.sources.index_format import Summary
from spdl_nodes.storage import Location, ObjectChanged

_log = logging.getLogger("spdl_nodes")

_THREADED_FROM, _THREADS = 32, 8


class IndexedFiles:
    """It scans nothing until its length is asked for, and loads an index at its first use.

    Records are read, not mapped: a mapping would change with its file under whoever kept a sample,
    and end the process with a bus error if the file were cut. No descriptor stays open.
    """

    def __init__(
        self,
        locations: list[Location],
        file_format: FileFormat,
        cache_dir: str | None,
        skips_damage: bool,
    ) -> None:
        self.locations, self._format, self._skips_damage = locations, file_format, skips_damage
        self._cache = IndexCache(file_format, cache_dir, thorough=skips_damage)
        self._summaries: list[Summary] = []
        #: The number of each file's first record, and then the total. Empty until surveyed.
        self._starts: list[int] = []
        self._digest = ""
        self._layouts: dict[int, Layout] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_layouts": {}}

    def __len__(self) -> int:
        return (self._starts or self._survey())[-1]

    def __getitem__(self, index: int) -> Any:
        items, error = self.read([index])
        if error is not None:
            raise error
        return items[0]

    @property
    def digest(self) -> str:
        """Stands for the files' contents and order, wherever they lie."""
        len(self)
        return self._digest

    @property
    def starts(self) -> list[int]:
        """The number of each file's first record, and then the total."""
        return self._starts or self._survey()

    def damage(self) -> list[tuple[int, str, Exception]]:
        """Return, for each loss, the number of the next record, the file's name and the error."""
        starts, found = self.starts, []
        for file, summary in enumerate(self._summaries):
            name = self.locations[file].name
            if self._format.skips_records and summary.count:
                skipped = self.layout(file).skipped()
                found += [(starts[file] + number, name, error) for number, error in skipped]
            if summary.damage:
                found.append((starts[file + 1], name, naming(FormatError(summary.damage), name)))
        return found

    def layout(self, file: int) -> Any:
        """Return the layout of a file that has records."""
        len(self)
        return self._layouts.get(file) or self._load(file)

    def read_spans(self, file: int, spans: Spans) -> list[bytes]:
        """Return parts of a file, which must still be the one that was indexed."""
        ((status, parts),) = read_ranges([(self.locations[file].name, spans)])
        if status != self._summaries[file].stamp:
            self._excuse(file, status)
        return parts  # type: ignore[no-any-return]

    def read(
        self, indices: Sequence[int], dropped: Collection[str] = ()
    ) -> tuple[list[Any], Exception | None]:
        """Return the items up to the first that cannot be read, and that one's error."""
        starts, layouts = self._starts or self._survey(), self._layouts
        if self._format.has_small_records:
            with suppress(Exception):  # One by one, the error comes in its place.
                return self._read_together(indices), None
        requests, makers, items = [], [], []
        failure: Exception | None = None
        for index in indices:
            file = bisect_right(starts, index) - 1
            try:
                layout = layouts.get(file) or self._load(file)
            except Exception as error:
                failure = error
                break
            spans, make = layout.locate(index - starts[file], dropped)
            requests.append((self.locations[file].name, spans))
            makers.append((file, make))
        for (file, make), (status, parts) in zip(makers, read_ranges(requests), strict=True):
            try:
                if status != self._summaries[file].stamp:
                    self._excuse(file, status)
                items.append(make(parts))
            except Exception as error:
                return items, naming(error, self.locations[file].name)
        return items, failure

    def _read_together(self, indices: Sequence[int]) -> list[Any]:
        starts, ascending = self._starts, sorted(indices)
        requests, makers, done = [], [], 0
        while done < len(ascending):
            file = bisect_right(starts, ascending[done]) - 1
            first, end = starts[file], bisect_left(ascending, starts[file + 1], done)
            spans, make = self.layout(file).locate_run([i - first for i in ascending[done:end]])
            requests.append((self.locations[file].name, spans))
            makers.append((file, make))
            done = end
        items: list[Any] = []
        for (file, make), (status, parts) in zip(makers, read_ranges(requests), strict=True):
            if status != self._summaries[file].stamp:
                self._excuse(file, status)
            items += make(parts)
        if ascending == indices:
            return items
        placed = items.copy()
        for place, item in zip(sorted(range(done), key=indices.__getitem__), items, strict=True):
            placed[place] = item
        return placed

    def _survey(self) -> list[int]:
        found = dict(enumerate(_map(self._cache.summary, self.locations)))
        # Ranks share the work: each passes over what another has begun, and waits for it last.
        for wait in (False, True):
            missing = [file for file, summary in found.items() if summary is None]
            if missing and not wait:
                _log.info("%s is indexing %d files", self._format.reader, len(missing))
            build = self._build if wait else self._build_unless_busy
            found.update(zip(missing, _map(build, missing), strict=True))
        summaries = [summary for summary in found.values() if summary is not None]
        for location, summary in zip(self.locations, summaries, strict=True):
            if summary.damage and not self._skips_damage:
                error = naming(FormatError(summary.damage), location.name)
                error.add_note("To read what comes before the damage, pass on_error='skip'.")
                raise error
        if not any(summary.count for summary in summaries):
            self._refuse_all_damaged(summaries)
            if unchosen := self._format.nothing_chosen([each.name for each in self.locations]):
                raise unchosen
        contents = ascii([(summary.content, summary.count) for summary in summaries])
        self._digest = blake2b(contents.encode(), digest_size=8).hexdigest()
        self._summaries = summaries
        self._starts = list(accumulate((summary.count for summary in summaries), initial=0))
        return self._starts

    def _refuse_all_damaged(self, summaries: list[Summary]) -> None:
        pairs = zip(self.locations, summaries, strict=True)
        if errors := [naming(FormatError(s.damage), each.name) for each, s in pairs if s.damage]:
            raise unreadable(self._format.reader, errors)

    def _build(self, file: int, wait: bool = True) -> Summary:
        summary, arrays, is_stored = self._cache.index(self.locations[file], wait)
        if summary.count and not is_stored:
            self._keep_layout(file, arrays)
        return summary

    def _build_unless_busy(self, file: int) -> Summary | None:
        try:
            return self._build(file, wait=False)
        except Busy:
            return None

    def _load(self, file: int) -> Layout:
        return self._keep_layout(file, self._same_index(file))

    def _keep_layout(self, file: int, arrays: Arrays) -> Layout:
        layout = self._format.layout(arrays)
        try:
            layout.attach(name := self.locations[file].name)
        except FormatError as error:
            raise naming(error, name) from None
        self._layouts[file] = layout
        return layout

    def _same_index(self, file: int) -> Arrays:
        """Return the index, unless the file differs in more than its permissions or links."""
        known, location = self._summaries[file], self.locations[file]
        if stamp_of(location.name)[:2] == known.stamp[:2]:
            summary, arrays, _ = self._cache.index(location)
            if summary == replace(known, stamp=(*known.stamp[:2], summary.stamp[2])):
                self._summaries[file] = summary
                return arrays
        raise _changed(location)

    def _excuse(self, file: int, status: Any) -> None:
        """Raise, unless what was read from a file with this `status` is good after all."""
        location = self.locations[file]
        if isinstance(status, int):
            raise OSError(status, os.strerror(status), location.name)
        if status is None or status[:2] != self._summaries[file].stamp[:2]:
            raise _changed(location)
        self._same_index(file)


class ReadRecords(Read):
    """Reads the records of `IndexedFiles`, and for `fields` a whole run of them at once."""

    def read_run(
        self, indices: Sequence[int], dropped: Collection[str]
    ) -> tuple[list[Any], Exception | None]:
        items, error = self.dataset.read(indices, dropped)
        if error is not None:
            error.add_note(f"Raised in stage {self.name!r}, reading index {indices[len(items)]}.")
        return items, error


def _map(function: Callable[[Any], Summary | None], files: Sequence[Any]) -> list[Summary | None]:
    return list(side_by_side(function, files, _THREADS if len(files) >= _THREADED_FROM else 0))


def _changed(location: Location) -> ObjectChanged:
    return ObjectChanged(
        f"{location.name} has changed since this graph indexed it; leave the files alone during a "
        "run, or build the graph again to index them anew"
    )
