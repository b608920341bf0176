"""Runs a loader's steps: images in `fields`, the rest in `prefetch`, and devices at the end."""

import pickle
from collections import defaultdict
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from spdl_nodes.engine.buffers import BufferPool
from spdl_nodes.ffcv._storage import Blobs
from spdl_nodes.ffcv.loader._numbers import NUMBER, with_dicts
from spdl_nodes.ffcv.loader._steps import Step
from spdl_nodes.ffcv.pipeline._built_in import is_built_in
from spdl_nodes.ffcv.pipeline._draws import reseed
from spdl_nodes.ffcv.pipeline._images import DecodeStored
from spdl_nodes.ffcv.transforms import ModuleWrapper
from spdl_nodes.nodes.fields.protocol import From
from spdl_nodes.nodes.node import Node
from spdl_nodes.nodes.transform import Map

#: What a loader hands an operation, as opposed to that one's arguments.
_HANDED = ("field", "metadata", "memory_read")

#: A batch on its way: its samples' numbers, a seed for each step, the results of the steps that
#: are still needed, and the shared memory of operations.
Batch = tuple[NDArray[np.int64], list[int], dict[Step, Any], dict[int, Any]]


class _OneAtATime(Map[tuple[Any, ...]]):
    _chunk_limit = 1  # Memory on the device is scarce: move nothing before it is asked for.


class Program:
    def __init__(self, steps: list[Step], outputs: list[Step], storage: Blobs) -> None:
        self._steps, self._outputs, self._storage = steps, outputs, storage
        self._early = [(n, step) for n, step in enumerate(steps) if not step.is_late]
        self._late = [(n, step) for n, step in enumerate(steps) if step.is_late]
        self._last_users = {step.input: step for _, step in (*self._early, *self._late)}
        self._images = {f"images{n}": step for n, step in enumerate(steps) if step.images}
        self._pools: defaultdict[Any, BufferPool] = defaultdict(BufferPool)
        self.is_built_in = all(
            is_built_in(type(each)) and not (isinstance(each, ModuleWrapper) and not step.is_late)
            for step in steps
            for each in step.operations
        )

    def signature(self) -> Any:
        """Differs if built-in operations would give something else."""
        if not self.is_built_in:
            return None
        return [
            (step.output, type(each), _arguments(each))
            for step in self._steps
            for each in step.operations
        ]

    def graph(
        self, batches: Node[Any], seed: int, workers: int, depth: int, across_epochs: bool
    ) -> Node[tuple[Any, ...]]:
        node = batches
        if self._images:
            lists: dict[str, Any] = {
                name: [From(NUMBER), DecodeStored(step.images)]
                for name, step in self._images.items()
                if step.images
            }
            node = node._as_operation()._rebuilt(with_dicts)
            node = node.fields(seed=seed, workers=workers, name="decoders", **lists)
        node = node.random_map(self._begin, seed, name="operations")
        if any(torch.device(step.state.device).type == "cuda" for _, step in self._late):
            node = node.pin_memory()
        return _OneAtATime(node.prefetch(depth, across_epochs=across_epochs), self._end, {})

    def _begin(self, decoded: Any, rng: np.random.Generator) -> Batch:
        self._storage.check()
        ids = decoded[NUMBER].numpy() if self._images else np.array(decoded, np.int64)
        seeds = rng.integers(2**63, size=len(self._steps)).tolist()
        results = {step: decoded[name].numpy() for name, step in self._images.items()}
        self._run(self._early, batch := (ids, seeds, results, dict[int, Any]()))
        return batch

    def _end(self, batch: Batch) -> tuple[Any, ...]:
        self._run(self._late, batch)
        return tuple(batch[2][step] for step in self._outputs)

    @torch.no_grad()
    def _run(self, steps: list[tuple[int, Step]], batch: Batch) -> None:
        ids, seeds, results, shared = batch
        for number, step in steps:
            if step.images is not None:
                continue
            reseed(seeds[number])
            try:
                results[step] = self._call(step, ids, results, shared)
            except Exception as error:
                name = type(step.operations[0]).__name__
                error.add_note(f"Raised by {name} in pipeline {step.output!r}.")
                raise

    def _call(
        self, step: Step, ids: NDArray[np.int64], results: dict[Step, Any], shared: dict[int, Any]
    ) -> Any:
        memory = self._allocate(step.memory, len(ids), step)
        if step.input is None:
            arguments = [ids.copy(), memory, step.entries, self._storage]
        else:
            arguments = [self._take(step.input, step, results), memory]
            if getattr(step.code, "with_indices", False):
                arguments.append(ids.copy())
        if step.fill_shared is not None:
            if (owner := id(step.operations[0])) not in shared:
                shared[owner] = self._allocate(step.shared_memory, len(ids), owner)
                step.fill_shared(shared[owner])
            arguments.append(shared[owner])
        if (result := step.code(*arguments)) is None:
            raise TypeError(
                "an operation's code must return the batch, or the memory that it filled"
            )
        return result

    def _take(self, source: Step, user: Step, results: dict[Step, Any]) -> Any:
        """An operation may work in place, so only a result's last user gets the original."""
        if self._last_users[source] is user and source not in self._outputs:
            return results.pop(source)
        value = results[source]
        if isinstance(value, np.ndarray):
            return value.copy()
        return value.clone() if isinstance(value, torch.Tensor) else value

    def _allocate(self, query: Any, count: int, user: Any) -> Any:
        if query is None:
            return None
        if isinstance(query, tuple | list):
            return tuple(self._allocate(each, count, (user, n)) for n, each in enumerate(query))
        shape = (count, *map(int, query.shape))
        if isinstance(query.dtype, torch.dtype):
            return torch.empty(shape, dtype=query.dtype, device=query.device)
        return self._pools[user].empty(shape, np.dtype(query.dtype))


def _arguments(operation: Any) -> Any:
    if isinstance(operation, ModuleWrapper):
        return id(operation.module)
    own = {name: value for name, value in vars(operation).items() if name not in _HANDED}
    try:
        return pickle.dumps(own)
    except Exception:
        return object()  # It equals nothing.
