import copy
import os
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from enum import Enum, auto
from typing import Any

import numpy as np

from spdl_nodes.engine.errors import describe, whole_number
from spdl_nodes.engine.limits import own_cpus
from spdl_nodes.ffcv._storage import Blobs
from spdl_nodes.ffcv.loader._numbers import SampleNumbers
from spdl_nodes.ffcv.loader._program import Program
from spdl_nodes.ffcv.loader._steps import compile_steps, output_specs
from spdl_nodes.ffcv.pipeline.pipeline_spec import PipelineSpec
from spdl_nodes.ffcv.reader import Reader
from spdl_nodes.ffcv.traversal_order.base import TraversalOrder
from spdl_nodes.nodes.node import Node
from spdl_nodes.nodes.ranks import find_placement


class OrderOption(Enum):
    """The order of a loader's samples: as stored, shuffled, or shuffled within open pages."""

    SEQUENTIAL = auto()
    RANDOM = auto()
    #: For a file larger than memory: each rank reads from `2 * batch_size` pages at a time.
    QUASI_RANDOM = auto()


class _BuiltInOrder(TraversalOrder):
    """Tells what an `OrderOption` gives. The loader's own attributes decide that."""

    def __init__(self, loader: "Loader") -> None:
        self.loader = loader

    def __getattr__(self, name: str) -> Any:
        if name in ("indices", "seed", "distributed"):
            return getattr(self.loader, name)
        raise AttributeError(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("indices", "seed", "distributed"):
            setattr(self.loader, name, value)
        else:
            super().__setattr__(name, value)

    def sample_order(self, epoch: int) -> Any:
        with self.loader._samples() as numbers:
            numbers.set_epoch(epoch)
            return np.fromiter(numbers, np.int64)


class _Loop(Iterator[tuple[Any, ...]]):
    def __init__(self, graph: Node[tuple[Any, ...]]) -> None:
        self._graph, self._batches = graph, iter(graph)
        self.has_ended = False

    def __next__(self) -> tuple[Any, ...]:
        if self.has_ended:
            raise StopIteration
        try:
            return next(self._batches)
        except StopIteration:
            self.has_ended = True
            raise

    def close(self) -> None:
        """End this loop early, and stop its workers."""
        if not self.has_ended:  # Otherwise a later loop may have the graph.
            self.has_ended = True
            self._graph.close()


class Loader:
    """Gives a tuple for each batch: the file's fields in order, then any other `pipelines`.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     _ = sn.write_beton(f"{folder}/a.beton", [{"x": 1}, {"x": 2}], progress=False)
    ...     [x.tolist() for (x,) in Loader(f"{folder}/a.beton", batch_size=2)]
    [[[1], [2]]]

    Args:
        fname: A local `.beton`.
        batch_size: The samples in a batch.
        num_workers: The threads that decode images. Below 1, one for each CPU that this rank has.
        os_cache: If False, raw images are read, and not mapped.
        order: An `OrderOption`, or a subclass of `TraversalOrder`.
        distributed: Give each rank its part, padded to equal lengths.
        seed: Decides the order and all draws. By default it is random, or 0 if `distributed`.
        indices: The samples to use.
        pipelines: For each output a list of operations and modules, a `PipelineSpec`, or None to
            leave a field out. A field that is not named gets its decoder and `ToTensor`.
        custom_fields: The class of each field that is not of a built-in kind.
        drop_last: Leave out a last batch that is short.
        batches_ahead: How many batches to have ready.
        recompile: Never begin an epoch early. Changed operations are noticed either way.
    """

    #: The graph of the latest loop, what that was built from, and a weak reference to the loop.
    _graph: Node[tuple[Any, ...]] | None
    _signature: Any
    _loop: Callable[[], Any]
    #: An order of the user's, and its latest epoch and answer.
    _own_order: TraversalOrder | None
    _custom: tuple[int, Any] | None

    def __init__(
        self,
        fname: str | os.PathLike[str],
        batch_size: int,
        num_workers: int = -1,
        os_cache: bool = True,
        order: OrderOption | type[TraversalOrder] = OrderOption.SEQUENTIAL,
        distributed: bool = False,
        seed: int | None = None,
        indices: Sequence[int] | None = None,
        pipelines: Mapping[str, Any] | None = None,
        custom_fields: Mapping[str, Any] | None = None,
        drop_last: bool = True,
        batches_ahead: int = 3,
        recompile: bool = False,
    ) -> None:
        is_custom = isinstance(order, type) and issubclass(order, TraversalOrder)
        if not is_custom and not isinstance(order, OrderOption):
            raise ValueError(
                f"order must be an OrderOption or a TraversalOrder subclass, got {describe(order)}"
            )
        self.fname, self.reader = fname, Reader(fname, custom_fields)
        self.batch_size = whole_number("batch_size", batch_size, least=1)
        self.batches_ahead = whole_number("batches_ahead", batches_ahead)
        self.num_workers = num_workers if num_workers > 0 else own_cpus()
        self.distributed, self.drop_last = bool(distributed), bool(drop_last)
        self.recompile = recompile
        if seed is None:
            seed = 0 if distributed else np.random.randint(2**31 - 1)
        self.seed = whole_number("seed", seed, least=None)
        self.indices = np.arange(self.reader.num_samples) if indices is None else np.array(indices)
        #: The number of the epoch that the next loop gives.
        self.next_epoch = 0
        #: What each output is made from, by name.
        self.pipeline_specs = output_specs(pipelines or {}, self.reader.handlers)
        self.field_name_to_f_ix = {name: n for n, name in enumerate(self.reader.field_names)}
        self._storage = Blobs(self.reader._node._dataset, bool(os_cache))
        self._use_order(order)
        self._samples()
        self._program()

    def __len__(self) -> int:
        if self._own_order is not None:
            count = len(self._custom_order(self._own_order))
        else:
            count = -(-len(self.indices) // self._world_size())
        return count // self.batch_size if self.drop_last else -(-count // self.batch_size)

    def __iter__(self) -> _Loop:
        program = self._program()
        settings = self.batch_size, self.drop_last, self.seed, self.num_workers, self._world_size()
        signature = program.signature(), settings, np.asarray(self.indices).tobytes()
        # Only operations of ours are known not to change, so only they run into the next epoch.
        runs_on = program.is_built_in and self._own_order is None and not self.recompile
        is_busy = (loop := self._loop()) is not None and not loop.has_ended
        if self._graph is None or is_busy or not runs_on or signature != self._signature:
            batches = self._samples().batch(self.batch_size, self.drop_last)
            self._graph = program.graph(
                batches, self.seed, self.num_workers, max(self.batches_ahead, 1), runs_on
            )
            self._signature = signature
        self._graph.set_epoch(self.next_epoch)
        self.next_epoch += 1
        loop = _Loop(self._graph)
        self._loop = weakref.ref(loop)
        return loop

    @property
    def traversal_order(self) -> TraversalOrder:
        """Its `sample_order(epoch)` gives the numbers of the samples that this rank reads."""
        return _BuiltInOrder(self) if self._own_order is None else self._own_order

    @traversal_order.setter
    def traversal_order(self, order: TraversalOrder) -> None:
        is_as_ever = isinstance(order, _BuiltInOrder) and order.loader is self
        self._own_order, self._custom = None if is_as_ever else order, None
        self._signature = None

    @property
    def first_traversal_order(self) -> Sequence[int]:
        """The numbers of the first epoch's samples."""
        return self.traversal_order.sample_order(0)

    def next_traversal_order(self) -> Any:
        """Return the numbers of the next loop's samples, with any that `drop_last` leaves out."""
        if self._own_order is not None:
            return self._custom_order(self._own_order)
        return self.traversal_order.sample_order(self.next_epoch)

    def generate_code(self) -> None:
        """Check the pipelines. Each loop asks its operations for their code anyway."""
        self._program()

    def filter(self, field_name: str, condition: Callable[[Any], Any]) -> "Loader":
        """Return a loader of the samples whose output `field_name` meets `condition`."""
        specs: dict[str, PipelineSpec] = self.pipeline_specs
        if field_name not in self.reader.handlers and field_name not in specs:
            raise KeyError(f"there is no field {field_name!r}, only {self.reader.field_names}")
        specs = {field_name: PipelineSpec(field_name), **specs}
        scan = self._with(self.indices, OrderOption.SEQUENTIAL)
        scan.distributed = scan.drop_last = False
        scan.recompile = True
        is_alone = isinstance(specs[field_name].source, str)
        scan.pipeline_specs = {field_name: specs[field_name]} if is_alone else specs
        kept = [bool(condition(sample)) for outputs in scan for sample in outputs[0]]
        return self._with(np.asarray(self.indices)[np.array(kept, bool)], self._order)

    def close(self) -> None:
        """Stop the workers now, and not when the loader is dropped. A loop starts them again."""
        if self._graph is not None:
            self._graph.close()

    def _with(self, indices: Any, order: Any) -> "Loader":
        twin = copy.copy(self)
        twin.indices, twin.next_epoch = indices, 0
        twin._use_order(order)
        return twin

    def _use_order(self, order: Any) -> None:
        self._order = order
        self._own_order = None if isinstance(order, OrderOption) else order(self)
        self._custom = None
        self._graph, self._signature, self._loop = None, None, lambda: None

    def _program(self) -> Program:
        return Program(
            *compile_steps(self.pipeline_specs, self.reader, self._storage), self._storage
        )

    def _world_size(self) -> int:
        return find_placement()[1] if self.distributed else 1

    def _custom_order(self, order: TraversalOrder) -> Any:
        if self._custom is None or self._custom[0] != self.next_epoch:
            self._custom = self.next_epoch, order.sample_order(self.next_epoch)
        return self._custom[1]

    def _samples(self) -> Node[Any]:
        node: Node[Any] = SampleNumbers(self.reader._node)
        if self._own_order is not None:
            return node.select(self._custom_order(self._own_order)).shard(0, 1)
        if not np.array_equal(self.indices, np.arange(len(node))):
            node = node.select(self.indices)
        if self._order is OrderOption.RANDOM:
            node = node.shuffle(self.seed)
        elif self._order is OrderOption.QUASI_RANDOM:
            node = node.shuffle(self.seed, window=2 * self.batch_size * self._world_size())
        return node.shard() if self.distributed else node.shard(0, 1)
