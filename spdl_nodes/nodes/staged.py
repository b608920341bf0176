"""What the operations with workers and an error policy have in common."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from spdl_nodes.engine.chunk import Chunk, Cursor
from spdl_nodes.engine.epoch import Epoch
from spdl_nodes.engine.failures import Tally
from spdl_nodes.engine.indices import Indices, is_endless
from spdl_nodes.engine.meter import Meter
from spdl_nodes.engine.options import Settings
from spdl_nodes.engine.seeds import first_position, make_key
from spdl_nodes.engine.stage import Stage
from spdl_nodes.engine.window import Result
from spdl_nodes.engine.work import Fused, Task
from spdl_nodes.nodes.handover import Cursors, Handover, saved_under
from spdl_nodes.nodes.metering import reader_of
from spdl_nodes.nodes.node import Node
from spdl_nodes.nodes.operation import Operation
from spdl_nodes.nodes.shard import unsharded
from spdl_nodes.nodes.state import Tie

T = TypeVar("T", covariant=True)

_ATTEMPTS = 10


class Staged(Operation[T]):
    _divisible = _keeps_positions = _calls_user = True
    _stage: Stage
    _spares: Operation[Any] | None = None

    def __init__(self, node: Node[Any], settings: Settings, what: str, one_to_one: bool) -> None:
        super().__init__(node)
        self._settings, self._name = settings, settings.name or f"{self._kind}({what})"
        self._one_to_one = one_to_one and settings.on_error != "skip"
        self._count_varies = not self._one_to_one
        self._indexed = self._indexed and self._one_to_one
        self._draws = self._draws or settings.on_error == "replace"
        if settings.on_error == "replace" and not (one_to_one and self._samples()._indexed):
            raise TypeError(
                f"on_error='replace' draws another item, so {self._name} must be a one-to-one map "
                "over an indexed input, with no filter, batch or stream between. Use 'skip' here."
            )

    def _length(self) -> int | None:
        return self.input._length() if self._one_to_one else None

    def _tie(self) -> Tie:
        portable = self._one_to_one and self._settings.ordered
        return self.input._tie() if portable else self._tied_to(Tie.RANK)

    def _take_over(self, handover: Handover, cursors: Cursors) -> Cursor:
        early = saved_under(f"{self._key}.delivered", cursors)
        handover.repeats(sum(stop - start for each in early for start, stop in each), self)
        cursor, key = self.input._hand_over(handover, cursors), f"{self._key}.failures"
        if tallies := list(saved_under(key, cursors)):  # Each rank goes on as the average old one.
            failed, seen = map(sum, zip(*tallies, strict=True))
            cursor[key] = [failed // len(tallies), -(-seen // len(tallies))]
        return cursor

    def _label(self) -> str:
        settings, default = self._settings, Settings()
        shown = ("workers", "backend", "ordered", "timeout", "key", "on_error", "max_failures")
        changed = [name for name in shown if getattr(settings, name) != getattr(default, name)]
        named = self._name if settings.name is None else f"{self._kind}(name={settings.name!r})"
        text = ", ".join([named[:-1], *(f"{n}={getattr(settings, n)!r}" for n in changed)]) + ")"
        return text.replace("(, ", "(", 1)

    def _make_stage(self, task: Task, **tuning: Any) -> None:
        reads = self._read_stages() if getattr(task, "read", None) is not None else []
        meter, depth = self._reading_stats(self._name), self._kinds.total()
        meter._is_fixed = self._kind in ("router", "unbatch")
        self._stage = Stage(
            self._run, meter, task, self._settings, reads=reads, depth=depth, **tuning
        )

    def _read_stages(self) -> list[Meter]:
        """Return the stages whose work it is to read the input's keys, the nearest first."""
        if isinstance(self.input, Staged) and isinstance(self.input._read, Fused):
            return [self.input._stage.stats, *self.input._stage.reads]
        return [reader_of(self.input)]

    def _hooked(self, chunks: Iterator[Chunk], epoch: Epoch) -> Iterator[Chunk]:
        stage = self._stage
        return self._run.hooked(chunks, epoch.scope, stage.stats, *stage.reads)

    def _workers_read(self) -> bool:
        """Whether the source is read in this stage's tasks, which must then hold the dataset."""
        return self._settings.keeps_functions()

    def _samples(self) -> Operation[Any]:
        """Return the node whose items this one's failures are counted in."""
        return self.input

    def _tally(self, epoch: Epoch, cursor: Cursor) -> Tally:
        length = self.input._length()
        sized = length is not None and not is_endless(length)
        return Tally(self._stage, self._settings, epoch, cursor, self._key, sized)

    def _attempt(self, source: Operation[Any], epoch: Epoch, indices: Indices) -> Result:
        """Run this stage on the one item of `source` at `indices`."""
        raise NotImplementedError

    def _redrawing(self, tally: Tally, epoch: Epoch, positions: Any) -> Callable[[int], Any] | None:
        replaces = self._settings.on_error == "replace"
        return partial(self._redraw, tally, epoch, positions) if replaces else None

    def _redraw(self, tally: Tally, epoch: Epoch, positions: Any, offset: int) -> Any:
        # Drawn from all ranks' items, so that the replacement is the same at any world size.
        if self._spares is None:
            self._spares = self._samples()._rebuilt(_for_spares)._plan(self._run)
        key, position = epoch.key(self._seed, self._key), first_position(positions[offset])
        errors = []
        for attempt in range(_ATTEMPTS):
            index = make_key(key, position, attempt) % self._spares._size()
            quiet = replace(epoch, failures=[], eager=False)
            _, outcome = self._attempt(self._spares, quiet, Indices(range(index, index + 1)))
            output = outcome.outputs[0]
            if not outcome.failed:
                return output
            errors.append(tally.tolerable(output, index))
        tally.give_up(f"and {_ATTEMPTS} replacements for position {position} failed too", errors)


def _for_spares(node: Operation[Any]) -> Operation[Any]:
    return node.input if node._kind == "prefetch" else unsharded(node)
