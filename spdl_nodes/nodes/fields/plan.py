"""Compiles the lists given to `fields`, and finds the mistakes that show without any data."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from graphlib import CycleError, TopologicalSorter
from itertools import takewhile
from typing import Any

import numpy as np
import torch

from spdl_nodes.engine.errors import describe
from spdl_nodes.engine.options import Options
from spdl_nodes.engine.seeds import make_key
from spdl_nodes.nodes.fields import checks, geometry
from spdl_nodes.nodes.fields.batch import (
    BranchStep,
    CallableStep,
    Declared,
    OperationStep,
    Path,
    Step,
)
from spdl_nodes.nodes.fields.operation import FieldOperation, SampleSpec
from spdl_nodes.nodes.fields.protocol import (
    Branching,
    Decoder,
    Following,
    From,
    SampleFunction,
    SampleOperation,
)
from spdl_nodes.nodes.fields.stages import Call, DefaultDecode, FieldRoute, Native


class FieldPlan:
    """What `fields` does with each field."""

    def __init__(self, lists: Mapping[str, Any], stack: Any) -> None:
        self._stack = _checked_stack(stack)
        self.dropped = {name for name, steps in lists.items() if steps is None}
        named = {name: _as_list(name, each) for name, each in lists.items() if each is not None}
        #: The stored field that each named one is made from.
        self.sources = {name: name for name in named}
        for name, steps in named.items():
            if steps and isinstance(steps[0], From):
                self.sources[name] = steps.pop(0).source
        followers = {n: s for n, s in named.items() if s and isinstance(s[0], Following)}
        #: Leaders come before their followers.
        self.routes = {
            name: _Compiler(name, self.stacks(name)).own(steps, self.sources[name])
            for name, steps in named.items()
            if name not in followers
        }
        leaders = dict(self.routes)
        for name, steps in followers.items():
            compiler = _Compiler(name, self.stacks(name))
            self.routes[name] = compiler.following(steps, leaders.get(steps[0].like))
        flat = {name: list(_flattened(steps)) for name, steps in named.items()}
        for name, (first, *_) in followers.items():
            geometry.check_followable(name, first.like, flat[first.like])
            if not geometry.is_left_to_user(name, flat[name], flat[first.like]):
                for route in leaders[first.like].walk():
                    route.follower = name
        #: The fields whose masks and boxes would have to follow them.
        self.moving = [name for name in leaders if any(map(geometry.moves_pixels, flat[name]))]
        every = [step for steps in flat.values() for step in steps]
        custom = [step for step in every if isinstance(step, FieldOperation)]
        drawing = SampleOperation | SampleFunction | FieldOperation
        self.draws = any(step.draws for step in every if isinstance(step, drawing))
        self.needs_ids = any(step.needs_ids for step in custom)
        self.devices = [step._device for step in custom if step._device is not None]
        #: The fields with steps on the batch, each after those that it needs.
        self.finishing = [
            name
            for name in self._in_order(flat)
            if name in named and any(route.steps for route in self.routes[name].walk())
        ]

    def stacks(self, name: str) -> bool:
        return self._stack if isinstance(self._stack, bool) else self._stack.get(name, True)

    def check_stack_names(self, names: Any) -> None:
        if not isinstance(self._stack, bool) and (unknown := self._stack.keys() - names):
            raise KeyError(f"stack= names {min(unknown)!r}, but the batch has only {list(names)}")

    def fixed_shapes(self) -> dict[Path, tuple[tuple[int, ...], np.dtype[Any]]]:
        """Return the outputs that a decoder can write straight into a batch."""
        return {
            route.path: (route.decoder.shape, route.decoder.dtype)
            for root in self.routes.values()
            for route in root.walk()
            if route.decoder and route.decoder.shape is not None
        }

    def _in_order(self, flat: dict[str, list[Any]]) -> list[str]:
        needs: dict[str, list[str]] = {name: [] for name in flat}
        for name, steps in flat.items():
            for step in steps:
                others = step.other_fields if isinstance(step, FieldOperation) else ()
                where = f"in field {name!r}, {type(step).__name__}"
                if isinstance(others, str):
                    raise TypeError(f"{where} must list its other_fields, like [{others!r}]")
                if others and step.per_sample:
                    raise TypeError(f"{where} cannot have both per_sample and other_fields")
                if gone := self.dropped.intersection(others):
                    raise ValueError(f"{where} needs the field {min(gone)!r}, which is dropped")
                needs[name] += others
        try:
            return list(TopologicalSorter(needs).static_order())
        except CycleError as error:
            cycle = " needs ".join(map(repr, reversed(error.args[1])))
            raise ValueError(f"the fields wait for each other: {cycle}") from None


@dataclass(frozen=True)
class _Reached:
    """What is known at some point of a list."""

    decoder: Decoder | None = None
    spec: SampleSpec | None = None
    #: The values are those of a decoder that follows another field.
    follows: bool = False
    #: The values are what the user's code has returned.
    called: bool = False


class _Compiler:
    def __init__(self, name: str, stacks: bool) -> None:
        self._name, self._stacks = name, stacks

    def own(self, steps: list[Any], source: str) -> FieldRoute:
        for place, step in enumerate(_flattened(steps)):
            if place or step is not steps[0] or not isinstance(step, SampleOperation):
                checks.check_not_first(self._name, step)
        route, reached = FieldRoute((self._name,), make_key(self._name)), _Reached()
        decodes = _is_per_sample(steps) or any(isinstance(step, Branching) for step in steps[:1])
        if decodes and not isinstance(steps[0], SampleOperation):
            if (native := _first_native(steps)) is None:
                route.stages.append(DefaultDecode(source))
            else:  # It draws nothing, so the list's own seeds are left for the operations.
                decoder = type(native)._fuse([])
                route.stages.append(Native(decoder))
                reached = _Reached(decoder)
        return self._extend(route, steps, reached)

    def following(self, steps: list[Any], leader: FieldRoute | None) -> FieldRoute:
        first, *rest = steps
        for step in _flattened(rest):
            checks.check_not_first(self._name, step)
        if leader is None or not any(isinstance(stage, Native) for stage in leader.stages):
            raise ValueError(
                f"field {self._name!r} follows {first.like!r}, so that field needs a list with "
                f"image operations of its own, like {first.like}=[V.Decode()]"
            )
        route = FieldRoute((self._name,), make_key(self._name))
        return self._mirror(route, leader, first, rest, _Reached())

    def _mirror(
        self,
        route: FieldRoute,
        leader: FieldRoute,
        first: Following,
        rest: list[Any],
        reached: _Reached,
    ) -> FieldRoute:
        for stage in leader.stages:
            if isinstance(stage, Native):
                stage.is_followed = True
                decoder = first._follow(stage.decoder)
                route.stages.append(Native(decoder, leader=stage))
                reached = _Reached(decoder, _spec_of(decoder), follows=True)
            elif isinstance(stage, Call):
                stage.follower = self._name
        for number, branch in enumerate(leader.branches):
            route.branches.append(
                self._mirror(_branch(route, number), branch, first, rest, reached)
            )
        return route if leader.branches else self._extend(route, rest, reached)

    def _extend(self, route: FieldRoute, steps: list[Any], reached: _Reached) -> FieldRoute:
        natives = calls = 0
        while _is_per_sample(steps):
            step, *rest = steps
            if isinstance(step, Branching):
                for number, branch in enumerate(step._branches):
                    own = self._extend(_branch(route, number), [*branch, *rest], reached)
                    route.branches.append(own)
                return route
            if isinstance(step, SampleOperation):
                operations = _leading_operations(steps)
                decoder = self._fuse(operations, reached)
                key = make_key("native", natives) if natives else None
                route.stages.append(Native(decoder, key, first=step if reached.called else None))
                reached, natives = _Reached(decoder, _spec_of(decoder)), natives + 1
                steps = steps[len(operations) :]
                continue
            if isinstance(step, FieldOperation):
                step = Declared(self._name, step)
            spec = (
                reached.spec and step.output(reached.spec) if isinstance(step, Declared) else None
            )
            shares = not (natives or calls) and (len(route.path) > 1 or reached.decoder is None)
            route.stages.append(Call(step, make_key("call", calls), shares))
            reached, calls, steps = replace(reached, spec=spec, called=True), calls + 1, rest
        route.stacks = self._stacks and (reached.decoder is None or reached.decoder.stacks)
        route.steps = self._on_batch(route.path, steps, reached.spec if route.stacks else None)
        return route

    def _fuse(self, operations: list[SampleOperation], reached: _Reached) -> Decoder:
        if reached.follows:
            raise TypeError(
                f"field {self._name!r} follows another's geometry, so {operations[0]!r} belongs in "
                "that one's list"
            )
        if reached.decoder is None:
            return type(operations[0])._fuse(operations)
        has_floats = reached.spec is not None and reached.spec.dtype.is_floating_point
        if has_floats and not operations[0]._takes_floats:
            raise TypeError(
                f"in field {self._name!r}, {operations[0]!r} takes whole-number pixels, but would "
                f"get {reached.spec}; move it before the step that gives those"
            )
        return reached.decoder.resume(operations)

    def _on_batch(
        self, path: Path, steps: list[Any], spec: SampleSpec | None, earlier: Any = None
    ) -> list[Step]:
        compiled: list[Step] = []
        drawing = 0
        for place, given in enumerate(steps):
            if isinstance(given, Branching):
                lists = enumerate([*branch, *steps[place + 1 :]] for branch in given._branches)
                branches = [self._on_batch((*path, n), each, spec, earlier) for n, each in lists]
                return [*compiled, BranchStep(branches)]
            step: Any = given._on_batch() if isinstance(given, SampleOperation) else given
            if (step is None and given is not None) or _is_per_sample([step]):
                checks.refuse_after_batch(self._name, given, earlier)
            if isinstance(step, FieldOperation):
                declared = Declared(self._name, step)
                spec = spec and declared.output(spec)
                # Only those that draw are counted, so that adding a transfer moves no draw.
                compiled.append(OperationStep(declared, path, make_key("batch", drawing, *path)))
                drawing += step.draws
            else:
                checks.check_batch_callable(self._name, step)
                compiled.append(CallableStep(step))
                spec = None
            if getattr(earlier, "_device", None) is None:
                earlier = step
        return compiled


def _as_list(name: str, steps: Any) -> list[Any]:
    if not isinstance(steps, list | tuple):
        raise TypeError(
            f"fields got {name}={describe(steps)}, but a field takes a list of operations, like "
            f"{name}=[...], or None to drop it. The options are seed, salt, batch_size, drop_last, "
            "stack, " + ", ".join(option for option in Options.__annotations__ if option != "key")
        )
    return list(steps)


def _checked_stack(stack: Any) -> bool | dict[str, bool]:
    flags = stack.values() if isinstance(stack, Mapping) else [stack]
    if not all(isinstance(flag, bool) for flag in flags):
        raise TypeError(
            f"stack takes True, False or a dict like {{'image': False}}, got {describe(stack)}"
        )
    return stack if isinstance(stack, bool) else dict(stack)


def _flattened(steps: Sequence[Any]) -> Iterator[Any]:
    for step in steps:
        if isinstance(step, Branching):
            for branch in step._branches:
                yield from _flattened(branch)
        else:
            yield step


def _is_per_sample(steps: Sequence[Any]) -> bool:
    """Whether the list starts with something for the workers."""
    if not steps:
        return False
    step = steps[0]
    if isinstance(step, Branching):
        return any(_is_per_sample([*branch, *steps[1:]]) for branch in step._branches)
    if isinstance(step, FieldOperation):
        return step.per_sample
    return isinstance(step, SampleOperation | SampleFunction)


def _first_native(steps: Sequence[Any]) -> SampleOperation | None:
    """Return the first native operation that the workers would run."""
    if not _is_per_sample(steps):
        return None
    step, *rest = steps
    if isinstance(step, Branching):
        return next(filter(None, (_first_native([*each, *rest]) for each in step._branches)), None)
    return step if isinstance(step, SampleOperation) else _first_native(rest)


def _leading_operations(steps: Sequence[Any]) -> list[SampleOperation]:
    return list(takewhile(lambda step: isinstance(step, SampleOperation), steps))


def _branch(route: FieldRoute, number: int) -> FieldRoute:
    return FieldRoute((*route.path, number), make_key("branch", number))


def _spec_of(decoder: Decoder) -> SampleSpec | None:
    if decoder.shape is None:
        return None
    batch: torch.Tensor = decoder.as_tensor(np.empty((1, *decoder.shape), decoder.dtype))
    return SampleSpec(batch.shape[1:], batch.dtype)
