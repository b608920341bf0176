"""The work of `fields`: decode runs of samples, then make tensors of a batch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from time import perf_counter
from typing import Any, TypeAlias

import torch
from numpy.typing import NDArray

from spdl_nodes.engine import cpu_clock
from spdl_nodes.engine.chunk import Chunk
from spdl_nodes.engine.errors import describe, escaped_stop
from spdl_nodes.engine.hooks import TaskHooks
from spdl_nodes.engine.readers import Reader
from spdl_nodes.engine.seeds import Hashes
from spdl_nodes.engine.work import Failed, Outcome, Spent
from spdl_nodes.io import File
from spdl_nodes.nodes.fields.batch import Finishing, Memory, Path, run_steps
from spdl_nodes.nodes.fields.defaults import collate_default, decode_default, stack_sized
from spdl_nodes.nodes.fields.geometry import check_sizes_kept, image_sizes, left_behind
from spdl_nodes.nodes.fields.plan import FieldPlan
from spdl_nodes.nodes.fields.protocol import RunReader
from spdl_nodes.nodes.fields.stacking import leave_unstacked, stack
from spdl_nodes.nodes.fields.stages import FieldRoute, InBatch, SampleRun
from spdl_nodes.nodes.mistakes import warn

#: One sample's values by field.
Decoded: TypeAlias = dict[Any, Any]
#: A batch's memory, for each output whose shape is known.
Arrays: TypeAlias = dict[Path, NDArray[Any]]

_PLAIN = (int, float, str, bool, type(None))


class _Id:
    """The key of a decoded sample's dataset id."""


@dataclass
class Samples:
    """A run of one batch's samples, with their rows of its memory."""

    keys: Sequence[Any]
    seeds: Hashes
    memory: Arrays

    def __len__(self) -> int:
        return len(self.keys)

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.memory.values())

    def __getitem__(self, part: Any) -> Any:
        if not isinstance(part, slice):
            return self.keys[part]
        memory = {path: array[part] for path, array in self.memory.items()}
        return Samples(self.keys[part], self.seeds[part], memory)


@dataclass(eq=False)
class FieldWork:
    """A `Task` over `Samples`."""

    plan: FieldPlan
    read: Reader | None
    #: It runs in a process of ours, whose global generators it may seed.
    reseeds: bool
    hooks: TaskHooks | None = None

    def __post_init__(self) -> None:
        plan = self.plan
        routes = plan.routes.items()
        self._staged = {name: route for name, route in routes if route.stages or route.branches}
        self._required = set(plan.sources.values())
        self._unread = plan.dropped - self._required
        self._made = {name: source for name, source in plan.sources.items() if name != source}
        self._run_reader = self.read if isinstance(self.read, RunReader) else None

    def identify_key(self, key: Any) -> str:
        return describe(key) if self.read is None else f"index {key} of the source"

    def __call__(self, keys: Samples, seconds: float, progress: Any = None) -> Outcome:
        cpu, started = cpu_clock.now(), perf_counter()
        samples, unread = self._read_samples(keys.keys, progress)
        reads = []
        if self.read is not None:
            reads.append(Spent(perf_counter() - started, cpu_clock.now() - cpu))
        ids = None
        if self.plan.needs_ids:
            ids, samples = [each.id for each in samples], [each.item for each in samples]
        if self.hooks is None:
            results = self._decode(keys, samples, ids, progress)
        else:
            results = [self._hooked(self.hooks, keys, samples, ids, n) for n in range(len(samples))]
        if unread is not None:
            results.append(Failed(unread, None))
        failed = [row for row, result in enumerate(results) if type(result) is Failed]
        return Outcome(results, perf_counter() - started, failed, reads=reads)

    def _hooked(
        self, hooks: TaskHooks, keys: Samples, samples: Sequence[Any], ids: Any, row: int
    ) -> Any:
        part = slice(row, row + 1)
        try:
            with hooks.around(samples[row]):
                (result,) = self._decode(keys[part], samples[part], ids and ids[part], None)
                if isinstance(result, Failed):
                    raise result.error
        except Exception as error:
            return Failed(escaped_stop(error), describe(samples[row]))
        return result

    def _decode(self, keys: Samples, samples: Sequence[Any], ids: Any, progress: Any) -> list[Any]:
        run = SampleRun(len(samples), keys.memory, progress, self.reseeds, ids)
        outputs = run.each(self._decode_defaults, samples)
        for row in run.errors:
            outputs[row] = {}
        for name, route in self._staged.items():
            column = route.run([each.get(name) for each in outputs], keys.seeds[: run.count], run)
            for output, value in zip(outputs, column, strict=True):
                output[name] = value
        for output, id in zip(outputs, ids or (), strict=False):
            output[_Id] = id
        results: list[Any] = list(outputs)
        for row, failure in run.errors.items():
            results[row] = Failed(escaped_stop(failure), describe(samples[row]))
        return results

    def _read_samples(
        self, keys: Sequence[Any], progress: Any
    ) -> tuple[Sequence[Any], Exception | None]:
        if self.read is None:
            return keys, None
        if self._run_reader is not None:
            return self._run_reader.read_run(keys, self._unread)
        samples: list[Any] = []
        for key in keys:
            if progress is not None:
                progress[0] = len(samples)
            try:
                samples.append(self.read(key))
            except Exception as error:
                return samples, error
        return samples, None

    def _decode_defaults(self, sample: Any) -> Decoded:
        if type(sample) is not dict and not isinstance(sample, Mapping):
            raise _not_a_dict(sample)
        if not self._required <= sample.keys():
            missing = min(self._required - sample.keys())
            raise KeyError(f"fields was given {missing}=, but the sample has only {list(sample)}")
        dropped, made = self.plan.dropped, self._made
        if dropped or type(sample) is not dict:
            decoded = {name: sample[name] for name in sample if name not in dropped}
        else:
            decoded = sample.copy()
        if made:
            decoded.update({name: sample[source] for name, source in made.items()})
        for name, value in decoded.items():
            if name not in self._staged:
                if not isinstance(value, _PLAIN):
                    decoded[name] = decode_default(made.get(name, name), value)
            elif isinstance(value, File) and not value.is_local:  # Once, whatever its format.
                decoded[name] = value.read()
        return decoded


def _not_a_dict(sample: Any) -> TypeError:
    if isinstance(sample, list) and sample and isinstance(sample[0], Mapping):
        return TypeError(
            "fields takes samples that are dicts, got a list of them; use either .batch() or "
            "batch_size=, once"
        )
    parts = "s[0], 'label': s[1]" if isinstance(sample, tuple | list) else "s"
    return TypeError(
        f"fields takes samples that are dicts, got a {type(sample).__name__}; before "
        f".batch(), name its parts, like .map(lambda s: {{'image': {parts}}})"
    )


@dataclass
class Gathered:
    """The samples of one batch, and the row of which memory each was decoded for."""

    samples: list[Decoded] = field(default_factory=list)
    homes: list[Arrays] = field(default_factory=list)
    rows: list[int] = field(default_factory=list)
    positions: list[Any] = field(default_factory=list)
    #: Fields that decoders have made for the whole batch.
    added: dict[str, Any] = field(default_factory=dict)

    def add_fields(self, fields: dict[str, Any]) -> None:
        if taken := fields.keys() & {*self.samples[0], *self.added}:
            raise KeyError(
                f"an operation adds the field {min(taken)!r}, but the batch already has one; "
                "rename one of them"
            )
        self.added |= fields

    def add(self, kept: Chunk, home: Arrays, rows: list[int]) -> None:
        self.samples += kept.items
        self.homes += [home] * len(rows)
        self.rows += rows
        self.positions.extend(kept.positions)


class Collator:
    """Makes batches of decoded samples, on the pulling thread."""

    def __init__(self, plan: FieldPlan) -> None:
        self._plan, self._memory = plan, Memory()
        self._is_first = True

    def __call__(self, batch: Gathered, arrays: Arrays, seeds: Any) -> dict[str, Any]:
        """Make the batch in `arrays`. `seeds()` gives its samples' seeds."""
        plan, samples = self._plan, batch.samples
        ids = [sample.pop(_Id) for sample in samples] if plan.needs_ids else None
        names = samples[0].keys()
        if (odd := next((each for each in samples if each.keys() != names), None)) is not None:
            raise KeyError(
                f"samples in one batch have different fields, {_outline(samples[0])} and "
                f"{_outline(odd)}; drop the optional ones, like .fields(extra=None), or name them, "
                "like .fields(extra=[], on_error='skip'), to skip the samples that lack them"
            )
        plan.check_stack_names(names)
        if self._is_first and plan.moving:
            self._is_first = False
            for message in left_behind(samples[0], plan.routes, plan.moving[0]):
                warn(message)
        with torch.no_grad():  # As it would be on any other thread.
            fields = {}
            for name in names:
                route = plan.routes.get(name) or FieldRoute((name,), 0, stacks=plan.stacks(name))
                fields[name] = self._stacked(route, [each[name] for each in samples], batch, arrays)
            fields |= batch.added
            if plan.finishing:
                finishing = Finishing(fields, seeds(), ids, self._memory)
                for name in plan.finishing:
                    fields[name] = _finished(plan.routes[name], fields[name], finishing)
        return fields

    def _stacked(
        self, route: FieldRoute, values: list[Any], batch: Gathered, arrays: Arrays
    ) -> Any:
        if route.branches:
            pairs = zip(route.branches, zip(*values, strict=True), strict=True)
            return [self._stacked(branch, list(each), batch, arrays) for branch, each in pairs]
        name, decoder = route.path[0], route.decoder
        if decoder is None:
            if not route.stacks:
                return leave_unstacked(name, values)
            if route.stages or len(route.path) > 1:
                return stack(name, values, partial(self._memory.empty, route.path))
            return collate_default(name, values)
        if (memory := arrays.get(route.path)) is not None:
            places = zip(values, batch.homes, batch.rows, strict=True)
            for place, (value, home, row) in enumerate(places):
                if value is not InBatch:
                    memory[place] = value
                elif row != place or home is not arrays:  # Skipped samples leave gaps to close.
                    memory[place] = home[route.path][row]
            tensor = decoder.as_tensor(memory[: len(values)])
            return tensor if route.stacks else list(tensor)
        if route.stacks:
            pool = self._memory.pools[route.path]
            if own := decoder.collate("_".join(map(str, route.path)), values, pool.empty):
                batch.add_fields(own[1])
                return own[0]
            return decoder.as_tensor(stack_sized(name, values, pool))
        return [decoder.as_tensor(value[None])[0] for value in values]


def _finished(route: FieldRoute, value: Any, batch: Finishing) -> Any:
    if route.branches:
        return [_finished(*pair, batch) for pair in zip(route.branches, value, strict=True)]
    if route.follower is None:
        return run_steps(route.steps, value, batch)
    before = image_sizes(value)
    value = run_steps(route.steps, value, batch)
    check_sizes_kept(route.follower, before, image_sizes(value))
    return value


def _outline(sample: Decoded) -> str:
    return f"{list(sample)}" + (f" in {describe(sample['__key__'])}" if "__key__" in sample else "")
