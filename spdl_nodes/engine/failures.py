"""A stage's error policy: what it raises, what it tolerates, and for how long."""

from collections import deque
from collections.abc import Callable, Iterator
from fractions import Fraction
from typing import Any, NoReturn, Protocol

from spdl_nodes.engine.chunk import Chunk, Cursor, Lazy
from spdl_nodes.engine.epoch import Epoch, Failure
from spdl_nodes.engine.errors import PipelineFailure, release_frames
from spdl_nodes.engine.notes import locate, say_where_added
from spdl_nodes.engine.options import Settings
from spdl_nodes.engine.seeds import first_position
from spdl_nodes.engine.stats import StageStats
from spdl_nodes.engine.work import Failed, Outcome

_JUDGED_AFTER = 100
# A stream that may never end cannot wait for its end to find that everything fails.
_HOPELESS_AFTER = 1000
_ERRORS_SHOWN = 10


class Stage(Protocol):
    name: str

    @property
    def stats(self) -> StageStats: ...


class Tally:
    """Counts one epoch's failures in the order of the stream, so that chunks do not matter."""

    def __init__(
        self, stage: Stage, settings: Settings, epoch: Epoch, cursor: Cursor, key: str, sized: bool
    ) -> None:
        self.key = f"{key}.failures"
        self.tolerant = settings.on_error != "raise"
        self.failed, self.seen = cursor.get(self.key, (0, 0))
        self._stage, self._settings, self._epoch, self._sized = stage, settings, epoch, sized
        self._errors: deque[Exception] = deque(maxlen=_ERRORS_SHOWN)

    def settle(
        self, chunk: Chunk, outcome: Outcome, redraw: Callable[[int], Any] | None = None
    ) -> Iterator[Chunk]:
        """Yield the good outputs, if any; then raise if a failure is not tolerated.

        `redraw(offset)` gives the output that replaces a failed one.
        """
        chunk = chunk.holding(outcome.outputs)
        about_to_judge = bool(chunk) and self.failed and self.seen < _JUDGED_AFTER
        if not outcome.failed and not about_to_judge:
            if self.tolerant:
                failed, seen = self.failed, range(self.seen + 1, self.seen + len(chunk) + 1)
                chunk = chunk.saving(self.key, Lazy(lambda count: [failed, count], seen))
                self.seen += len(chunk)
            yield chunk
            return
        kept, counts, failures = [], [], set(outcome.failed)
        try:
            for offset, output in enumerate(outcome.outputs):
                if offset not in failures:
                    self.count_success()
                else:
                    self.count_failure(output, chunk.positions[offset])
                    if redraw is None:
                        continue
                    chunk.items[offset] = redraw(offset)
                kept.append(offset)
                counts.append([self.failed, self.seen])
        except Exception:
            if kept:
                yield self._kept(chunk, kept, counts)
            raise
        if kept:
            yield self._kept(chunk, kept, counts)

    def count_success(self) -> None:
        self.seen += 1
        if self.seen == _JUDGED_AFTER:
            self._judge_share()

    def tolerable(self, failed: Failed, position: Any) -> Exception:
        """Return the error with a note of its place, or raise it if the policy does not apply."""
        error = failed.error
        if failed.item is not None:
            locate(error, self._stage.name, position, failed.item)
            say_where_added(error, self._stage.stats)
            if isinstance(error, self._settings.tolerated):
                return error
        raise error

    def count_failure(self, failed: Failed, position: Any) -> None:
        error, stage = self.tolerable(failed, position), self._stage
        self.failed += 1
        self.seen += 1
        stage.stats.failures += 1
        release_frames(error)
        self._errors.append(error)
        place = first_position(position)
        self._epoch.failures.append(
            Failure(stage.name, self._epoch.number, place, str(failed.item), error)
        )
        budget = self._settings.max_failures
        if isinstance(budget, Fraction):
            if self.seen >= _JUDGED_AFTER:
                self._judge_share()
        elif budget is not None:
            if self.failed > budget:
                self.give_up(f"more than max_failures={budget} allows")
        elif not self._sized and self.failed == self.seen == _HOPELESS_AFTER:
            self.give_up("which is all of them so far; set max_failures= to allow that")

    def finish(self) -> None:
        """Judge the epoch as a whole."""
        if self.failed and self.failed == self.seen and self._settings.on_error == "skip":
            self.give_up("which is all of them")
        self._judge_share()

    def give_up(self, reason: str, errors: list[Exception] | None = None) -> NoReturn:
        earlier = RuntimeError("these failures happened before the state was saved")
        raise PipelineFailure(
            f"stage {self._stage.name!r} failed on {self.failed} of {self.seen} items, {reason}",
            errors or list(self._errors) or [earlier],
        )

    def _judge_share(self) -> None:
        budget = self._settings.max_failures
        if isinstance(budget, Fraction) and self.failed > budget * self.seen:
            self.give_up(f"more than max_failures={budget} allows")

    def _kept(self, chunk: Chunk, offsets: list[int], counts: list[list[int]]) -> Chunk:
        kept = chunk.pick(offsets)
        return kept.saving(self.key, counts) if self.tolerant else kept
