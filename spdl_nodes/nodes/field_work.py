"""The work of `fields`: decode runs of samples, then make tensors of a batch."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from time import perf_counter
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from spdl_nodes.engine.errors import describe, escaped_stop
from spdl_nodes.engine.options import Options
from spdl_nodes.engine.readers import Reader
from spdl_nodes.engine.seeds import Hashes, hashes, make_key
from spdl_nodes.engine.work import Failed, Outcome
from spdl_nodes.io import File
from spdl_nodes.nodes.field_defaults import collate_default, decode_default, stack_sized
from spdl_nodes.nodes.field_protocol import Decoder, RunReader, SampleOperation

#: One sample's values by field.
Decoded = dict[str, Any]

_RANDOM_NAMES = (
    "Rand",
    "ColorJitter",
    "AutoAugment",
    "TrivialAugment",
    "AugMix",
    "ElasticTransform",
    "GaussianBlur",
    "ScaleJitter",
    "JPEG",
)
_PLAIN = (int, float, str, bool, type(None))


class _InBatch:
    """Stands for a value that has been written to the batch's memory."""


@dataclass(frozen=True)
class Field:
    """A field's list: its per-sample operations, fused, and its callables on the batch."""

    decoder: Decoder | None = None
    callables: tuple[Callable[[Any], Any], ...] = ()
    draws: bool = False

    @staticmethod
    def parse(name: str, steps: Any) -> "Field | None":
        if steps is None:
            return None
        if not isinstance(steps, list | tuple):
            raise TypeError(
                f"fields got {name}={describe(steps)}, but a field takes a list of operations, "
                f"like {name}=[...], or None to drop it. The options are seed, salt, "
                + ", ".join(option for option in Options.__annotations__ if option != "key")
            )
        operations = list(takewhile(lambda step: isinstance(step, SampleOperation), steps))
        callables = tuple(steps[len(operations) :])
        for step in callables:
            _check_batch_callable(name, step)
        decoder = type(operations[0]).fuse(operations) if operations else None
        return Field(decoder, callables, any(step.draws for step in operations))


def _check_batch_callable(name: str, step: Any) -> None:
    if isinstance(step, SampleOperation):
        raise TypeError(
            f"in field {name!r}, {step!r} acts on each sample, but follows a callable on the "
            "whole batch; move it before that"
        )
    if isinstance(step, type) or not callable(step):
        raise TypeError(
            f"in field {name!r}, {describe(step)} is neither an operation nor a function on the "
            "batch; an operation is written with its brackets, like V.RandomHorizontalFlip()"
        )
    if type(step).__module__.startswith("torchvision.") and type(step).__name__ == "ToTensor":
        raise TypeError(
            f"in field {name!r}, the batch is a tensor already; V.Normalize(mean, std) does the "
            "work of torchvision's ToTensor and Normalize"
        )
    if (drawing := _random_torchvision(step)) is not None:
        raise TypeError(
            f"in field {name!r}, torchvision's {type(drawing).__name__} would draw once for the "
            "whole batch. Use the operation from spdl_nodes.vision, or apply it to each sample "
            "with .random_map(sn.seeded(transform)) before .batch()."
        )


def _random_torchvision(step: Any) -> Any:
    kind = type(step)
    if kind.__module__.startswith("torchvision.") and kind.__name__.startswith(_RANDOM_NAMES):
        return step
    parts = getattr(step, "transforms", None)
    if not isinstance(parts, list | tuple):
        parts = list(step.children()) if isinstance(step, torch.nn.Module) else []
    return next((found for part in parts if (found := _random_torchvision(part)) is not None), None)


@dataclass
class Samples:
    """A run of one batch's samples, with their rows of its memory."""

    keys: Sequence[Any]
    seeds: Hashes
    memory: dict[str, NDArray[Any]]

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, part: Any) -> Any:
        if not isinstance(part, slice):
            return self.keys[part]
        memory = {name: array[part] for name, array in self.memory.items()}
        return Samples(self.keys[part], self.seeds[part], memory)


@dataclass(eq=False)
class FieldWork:
    """A `Task` over `Samples`."""

    fields: dict[str, Field | None]
    read: Reader | None
    tolerated: Any

    def __post_init__(self) -> None:
        self._decoders = {
            name: field.decoder for name, field in self.fields.items() if field and field.decoder
        }
        self._keys = {name: make_key(name) for name in self._decoders}
        self._required = {name for name, field in self.fields.items() if field is not None}
        self._dropped = self.fields.keys() - self._required
        self._run_reader = self.read if isinstance(self.read, RunReader) else None

    def fixed_shapes(self) -> dict[str, tuple[tuple[int, ...], np.dtype[Any]]]:
        decoders = self._decoders.items()
        return {name: (each.shape, each.dtype) for name, each in decoders if each.shape is not None}

    def identify_key(self, key: Any) -> str:
        return describe(key) if self.read is None else f"index {key} of the source"

    def __call__(self, keys: Samples, seconds: float, progress: Any = None) -> Outcome:
        started = perf_counter()
        samples, unread = self._read_samples(keys.keys, progress)
        outputs = []
        errors: dict[int, Exception] = {}
        for row, sample in _tracked(samples, progress):
            try:
                outputs.append(self._decode_defaults(sample))
            except Exception as error:
                outputs.append({})
                errors[row] = error
        for name in self._decoders:
            self._decode_field(name, keys, outputs, errors, progress)
        results: list[Any] = [*outputs, *([] if unread is None else [Failed(unread, None)])]
        for row, failure in errors.items():
            results[row] = Failed(escaped_stop(failure), describe(samples[row]))
        failed = [*sorted(errors), *([] if unread is None else [len(samples)])]
        return Outcome(results, perf_counter() - started, failed)

    def _read_samples(
        self, keys: Sequence[Any], progress: Any
    ) -> tuple[Sequence[Any], Exception | None]:
        if self.read is None:
            return keys, None
        if self._run_reader is not None:
            return self._run_reader.read_run(keys, self._dropped)
        samples = []
        for _, key in _tracked(keys, progress):
            try:
                samples.append(self.read(key))
            except Exception as error:
                return samples, error
        return samples, None

    def _decode_defaults(self, sample: Any) -> Decoded:
        if not isinstance(sample, Mapping):
            parts = "s[0], 'label': s[1]" if isinstance(sample, tuple | list) else "s"
            raise TypeError(
                f"fields takes samples that are dicts, got a {type(sample).__name__}; before "
                f".batch(), name its parts, like .map(lambda s: {{'image': {parts}}})"
            )
        if not self._required <= sample.keys():
            missing = min(self._required - sample.keys())
            raise KeyError(f"fields was given {missing}=, but the sample has only {list(sample)}")
        decoded = {name: sample[name] for name in sample if name not in self._dropped}
        for name, value in decoded.items():
            if name not in self._decoders:
                if not isinstance(value, _PLAIN):
                    decoded[name] = decode_default(name, value)
            elif isinstance(value, File) and not value.is_local:  # Once, whatever its format.
                decoded[name] = value.read()
        return decoded

    def _decode_field(
        self,
        name: str,
        keys: Samples,
        outputs: list[Decoded],
        errors: dict[int, Exception],
        progress: Any,
    ) -> None:
        decoder, memory = self._decoders[name], keys.memory.get(name)
        seeds = hashes(self._keys[name], keys.seeds)
        if memory is not None and not errors:
            count = len(outputs)
            values = [output[name] for output in outputs]
            errors.update(decoder.decode_into(values, seeds[:count], memory[:count]))
            for output in outputs:
                output[name] = _InBatch
            return
        for row, output in _tracked(outputs, progress):
            try:
                if row not in errors:
                    output[name] = decoder.decode(output[name], int(seeds[row]))
            except Exception as error:
                errors[row] = error

    def collate(
        self, samples: list[Decoded], rows: list[int], memory: dict[str, NDArray[Any]]
    ) -> dict[str, Any]:
        """Make the batch of `samples`, which were decoded for these `rows` of `memory`."""
        names = samples[0].keys()
        if (odd := next((each for each in samples if each.keys() != names), None)) is not None:
            raise KeyError(
                f"samples in one batch have different fields, {_outline(samples[0])} and "
                f"{_outline(odd)}; drop the optional ones, like .fields(extra=None), or name them, "
                "like .fields(extra=[], on_error='skip'), to skip the samples that lack them"
            )
        batch = {}
        for name in names:
            values = [sample[name] for sample in samples]
            value = self._collate_field(name, values, rows, memory.get(name))
            with torch.no_grad():  # As it would be on any other thread.
                for function in (self.fields.get(name) or Field()).callables:
                    value = function(value)
            batch[name] = value
        return batch

    def _collate_field(
        self, name: str, values: list[Any], rows: list[int], memory: NDArray[Any] | None
    ) -> Any:
        if memory is not None:
            for place, (row, value) in enumerate(zip(rows, values, strict=True)):
                if value is not _InBatch or row != place:  # Skipped samples leave gaps to close.
                    memory[place] = memory[row] if value is _InBatch else value
            return self._decoders[name].as_tensor(memory[: len(rows)])
        if name in self._decoders:
            return self._decoders[name].as_tensor(stack_sized(name, values))
        return collate_default(name, values)


def _outline(sample: Decoded) -> str:
    return f"{list(sample)}" + (f" in {describe(sample['__key__'])}" if "__key__" in sample else "")


def _tracked(values: Sequence[Any], progress: Any) -> Iterator[tuple[int, Any]]:
    """Like `enumerate`, and tell the parent of a worker process which sample it is on."""
    for row, value in enumerate(values):
        if progress is not None:
            progress[0] = row
        yield row, value
