"""Turns a loader's pipelines into steps, and finds the mistakes that show without any data.

Only the decoding of images goes through `.fields`, whose steps take tensors and chain in one list.
FFCV's take NumPy arrays, are declared anew each epoch, share memory and branch off other outputs.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from spdl_nodes.engine.errors import describe
from spdl_nodes.ffcv._storage import Blobs
from spdl_nodes.ffcv.fields.base import Decoder
from spdl_nodes.ffcv.pipeline._as_numba import as_under_numba
from spdl_nodes.ffcv.pipeline._built_in import Fusing, is_built_in, is_rgb
from spdl_nodes.ffcv.pipeline._images import StoredImages
from spdl_nodes.ffcv.pipeline.operation import AllocationQuery, Code, Operation, State
from spdl_nodes.ffcv.pipeline.pipeline_spec import PipelineSpec
from spdl_nodes.ffcv.reader import Reader
from spdl_nodes.ffcv.transforms import ModuleWrapper, ToTensor

_CPU = torch.device("cpu")


@dataclass(eq=False)
class Step:
    """An operation at one place, or an image decoder and those that have fused with it."""

    output: str
    field_name: str
    operations: list[Operation]
    #: None for a decoder.
    input: "Step | None"
    state: State
    entries: Any
    code: Code
    memory: Any
    shared_memory: Any
    fill_shared: Code | None
    #: For an image decoder of ours, the native operations that have fused so far.
    native: list[Any] | None = None
    #: Set if the workers run it, in place of `code`.
    images: StoredImages | None = None

    @property
    def is_late(self) -> bool:
        """It is on a device, or follows what is, so it runs on the consumer's thread and stream."""
        is_elsewhere = torch.device(self.state.device).type != "cpu"
        return is_elsewhere or (self.input is not None and self.input.is_late)


def output_specs(
    pipelines: Mapping[str, Any], fields: Mapping[str, Any]
) -> dict[str, PipelineSpec]:
    specs = {}
    for name in {**fields, **pipelines}:
        spec = pipelines.get(name, ())
        if isinstance(spec, Sequence) and not isinstance(spec, str):
            spec = PipelineSpec(name, None, spec)
        if spec is None:
            continue
        if not isinstance(spec, PipelineSpec):
            raise ValueError(
                f"pipelines[{name!r}] must be a list, a PipelineSpec or None, got {describe(spec)}"
            )
        if not isinstance(spec.source, Operation | torch.nn.Module) and spec.source not in fields:
            raise ValueError(
                f"pipeline {name!r} reads {spec.source!r}, but the file has only {list(fields)}; "
                "to name an output otherwise, give it a PipelineSpec(source=...)"
            )
        specs[name] = spec
    return specs


def compile_steps(
    specs: Mapping[str, PipelineSpec], reader: Reader, storage: Blobs
) -> tuple[list[Step], list[Step]]:
    """Return all steps, each after its input, and the last one of each output."""
    compiler, lasts = _Compiler(specs, reader, storage), dict[str, Step]()
    while waiting := [name for name in specs if name not in lasts]:
        ready = [name for name in waiting if compiler.can_start(specs[name])]
        if not ready:
            raise ValueError(
                f"the source of pipeline {waiting[0]!r}, {describe(specs[waiting[0]].source)}, "
                "must be an operation in another pipeline, the very same object"
            )
        for name in ready:
            lasts[name] = compiler.add(name, specs[name])
    compiler.finish()
    return compiler.steps, [lasts[name] for name in specs]


class _Compiler:
    def __init__(self, specs: Mapping[str, PipelineSpec], reader: Reader, storage: Blobs) -> None:
        self._reader, self._storage = reader, storage
        self.steps: list[Step] = []
        #: By id, each operation that a pipeline goes on from, and the steps that end with it.
        self._sources: dict[int, list[Step]] = {
            id(spec.source): [] for spec in specs.values() if not isinstance(spec.source, str)
        }

    def can_start(self, spec: PipelineSpec) -> bool:
        return isinstance(spec.source, str) or bool(self._sources[id(spec.source)])

    def add(self, name: str, spec: PipelineSpec) -> Step:
        rest = list(spec.transforms or ())
        if isinstance(spec.source, str):
            if spec.decoder is None and not rest:
                rest.append(ToTensor())
            step = self._extend(name, spec.source, None, self._decoder(name, spec, rest))
        elif spec.decoder is not None:
            raise ValueError(f"pipeline {name!r} goes on from an operation, so it takes no decoder")
        else:
            step = self._sources[id(spec.source)][0]
        for given in rest:
            if isinstance(given, Decoder):
                raise TypeError(
                    f"in pipeline {name!r}, {type(given).__name__} is a decoder, so it must be "
                    "the first operation, and the only decoder"
                )
            step = self._extend(name, step.field_name, step, given)
        return step

    def finish(self) -> None:
        if twice := [steps for steps in self._sources.values() if len(steps) > 1]:
            raise ValueError(
                f"a pipeline goes on from a {type(twice[0][0].operations[-1]).__name__} that is "
                "used in several places; give each place an object of its own"
            )
        for step in self.steps:
            if step.native is not None:
                shape = tuple(step.state.shape)
                images = StoredImages(self._storage, step.entries, step.native, shape)
                step.code, step.memory = images.decode_batch, AllocationQuery(shape, images.dtype)
                step.images = None if images.is_light else images

    def _decoder(self, name: str, spec: PipelineSpec, rest: list[Any]) -> Operation:
        handler: Any = self._reader.handlers[str(spec.source)]
        if not hasattr(handler, "get_decoder_class"):
            raise TypeError(f"{type(handler).__name__} must define get_decoder_class()")
        kind, decoder = handler.get_decoder_class(), spec.decoder
        if decoder is None and isinstance(rest[0], (kind, Decoder)):
            decoder = rest.pop(0)
        if decoder is None:
            try:
                decoder = kind()
            except TypeError as error:
                raise ValueError(
                    f"pipeline {name!r} must start with a {kind.__name__}, which needs arguments"
                ) from error
        is_related = isinstance(decoder, kind) or issubclass(kind, type(decoder))
        if isinstance(decoder, Decoder) and is_built_in(type(decoder)) and not is_related:
            raise TypeError(
                f"in pipeline {name!r}, {type(decoder).__name__} cannot decode the "
                f"{type(handler).__name__} {spec.source!r}; start with {kind.__name__}"
            )
        return decoder

    def _extend(self, name: str, field_name: str, before: Step | None, given: Any) -> Step:
        operation = ModuleWrapper(given) if isinstance(given, torch.nn.Module) else given
        if not isinstance(operation, Operation):
            raise TypeError(
                f"in pipeline {name!r}, {describe(given)} is neither an Operation nor a "
                "torch.nn.Module; an operation is written with its brackets, like ToTensor()"
            )
        try:
            step = self._declared(name, field_name, before, operation)
        except Exception as error:
            error.add_note(f"Raised by {type(given).__name__} in pipeline {name!r}.")
            raise
        if id(given) in self._sources:
            self._sources[id(given)].append(step)
        return step

    def _declared(
        self, name: str, field_name: str, before: Step | None, operation: Operation
    ) -> Step:
        entries = self._reader.metadata[f"f{self._reader.field_names.index(field_name)}"]
        operation.accept_field(self._reader.handlers[field_name])
        operation.accept_globals(entries, self._storage.read)
        given = State(True, _CPU, (), np.dtype(np.uint8)) if before is None else before.state
        state, memory = _checked(operation.declare_state_and_memory(replace(given)))
        native = None
        fuses = before is None or (self._is_open(before) and is_rgb(given))
        if fuses and isinstance(operation, Fusing) and is_built_in(type(operation)):
            native = operation._native(given)
        if native is not None and before is not None and before.native is not None:
            before.native += native
            before.operations.append(operation)
            before.state = state
            return before
        own = as_under_numba if state.jit_mode else lambda code: code
        shared = operation.declare_shared_memory(given), operation.generate_code_for_shared_state()
        code = own(operation.generate_code())
        if not callable(code):
            raise TypeError(f"generate_code() must return a function, got {describe(code)}")
        step = Step(
            name,
            field_name,
            [operation],
            before,
            state,
            entries,
            code,
            memory,
            shared[0],
            own(shared[1]),
            native,
        )
        self.steps.append(step)
        return step

    def _is_open(self, step: Step) -> bool:
        """Whether more may fuse with it, since no other pipeline needs what it gives now."""
        return step.native is not None and id(step.operations[-1]) not in self._sources


def _checked(declaration: Any) -> tuple[State, Any]:
    if isinstance(declaration, tuple | list) and len(declaration) == 2:
        state, memory = declaration
        queries = memory if isinstance(memory, tuple | list) else [memory]
        if isinstance(state, State) and all(isinstance(q, AllocationQuery | None) for q in queries):
            return state, memory
    raise TypeError(
        "declare_state_and_memory must return a State and an AllocationQuery, a tuple of those or "
        f"None; it gave {describe(declaration)}"
    )
