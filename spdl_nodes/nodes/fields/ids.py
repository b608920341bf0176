"""Carries each sample's dataset id from its source to `fields`, past the user's functions."""

import copy
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from spdl_nodes.engine.chunk import Chunk, Cursor
from spdl_nodes.engine.epoch import Epoch
from spdl_nodes.engine.errors import describe
from spdl_nodes.engine.indices import Indices
from spdl_nodes.engine.readers import Reader
from spdl_nodes.engine.run import Run
from spdl_nodes.engine.seeds import position_array
from spdl_nodes.engine.work import with_field
from spdl_nodes.nodes.fields.protocol import RunReader
from spdl_nodes.nodes.grouping import GroupBy
from spdl_nodes.nodes.operation import Operation
from spdl_nodes.nodes.rearranging import Rearranging
from spdl_nodes.nodes.source import IndexedSource
from spdl_nodes.nodes.transform import Transform

# Item i of these is made from item i of their inputs.
_IN_STEP = ("map", "random_map", "cache", "enumerate", "zip", "prefetch")
_BLIND = ("batch", "prefetch", "sync_ranks")


class Identified:
    """An item and its id. A transform reaches through it by `key=`, or to all of it by `...`."""

    __slots__ = ("id", "item")

    def __init__(self, id: int, item: Any) -> None:
        self.id, self.item = id, item

    def __getitem__(self, key: Any) -> Any:
        return self.item if key is ... else self.item[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        self.item = value if key is ... else with_field(self.item, key, value)

    def __repr__(self) -> str:
        return describe(self.item)


@dataclass(eq=False)
class _ReadIdentified:
    read: Any

    @property
    def name(self) -> str:
        return str(self.read.name)

    def __call__(self, key: Identified) -> Identified:
        return Identified(key.id, self.read(key.item))


class _ReadIdentifiedRuns(_ReadIdentified):
    def read_run(
        self, keys: Sequence[Identified], dropped: Collection[str]
    ) -> tuple[list[Any], Exception | None]:
        items, error = self.read.read_run([key.item for key in keys], dropped)
        return [Identified(key.id, item) for key, item in zip(keys, items, strict=False)], error


class _Identify(Operation[Identified]):
    _kind = "identify"
    _transparent = _divisible = _keeps_positions = True

    def __init__(self, node: Operation[Any], first: int) -> None:
        super().__init__(node)
        self._first = first

    def _bind(self, run: Run) -> None:
        read: Reader | None = self.input._read
        wrap = _ReadIdentifiedRuns if isinstance(read, RunReader) else _ReadIdentified
        self._read = read and wrap(read)

    def _stream(self, epoch: Epoch, cursor: Cursor, indices: Indices | None) -> Iterator[Chunk]:
        return map(self._identified, self.input._stream(epoch, cursor, indices))

    def _identified(self, chunk: Chunk) -> Chunk:
        ids = position_array(chunk.positions) % self._size() + self._first
        return chunk.holding(list(map(Identified, ids.tolist(), chunk.items)))


def check_ids_reach(graph: Operation[Any]) -> None:
    """Raise unless `with_ids` will work. It asks for no length, since that may scan files."""
    _rewritten(graph, lambda _: 0)


def with_ids(graph: Operation[Any]) -> Operation[Any]:
    """Return the graph with `Identified` samples. Its states are those of `graph`."""
    firsts: dict[int, int] = {}
    total = 0

    def first_id(source: Operation[Any]) -> int:
        nonlocal total
        dataset = next(node for node in source._walk() if isinstance(node, IndexedSource))._dataset
        if id(dataset) not in firsts:  # Several datasets are numbered on, as in a ConcatDataset.
            firsts[id(dataset)], total = total, total + len(dataset)
        return firsts[id(dataset)]

    return _rewritten(graph, first_id)


def _rewritten(node: Operation[Any], first_id: Callable[[Any], int]) -> Operation[Any]:
    if _is_in_source_order(node):
        return _Identify(node, first_id(node))
    twin = copy.copy(node)
    if isinstance(twin, Transform) and twin._kind not in ("collate", "unbatch"):
        if twin._settings.backend == "interpreter":
            raise _cannot_follow(node, "Use another backend")
        if twin._settings.key is None:
            twin._settings = replace(twin._settings, key=...)
    elif isinstance(twin, GroupBy):
        twin._group_key = partial(_of_item, twin._group_key)
    elif not node.inputs or node._streams_files:
        raise _cannot_follow(node, "Only an indexed source numbers its samples")
    elif node._kind in ("cache", "zip") or not (
        isinstance(node, Rearranging) or node._kind in _BLIND
    ):
        early = node._kind in _IN_STEP
        raise _cannot_follow(
            node, "Put it before any reordering or filter" if early else "Remove it"
        )
    twin.inputs = tuple(_rewritten(each, first_id) for each in node.inputs)
    return twin


def _is_in_source_order(node: Operation[Any]) -> bool:
    if isinstance(node, IndexedSource):
        return True
    replaces = isinstance(node, Transform) and node._settings.on_error == "replace"
    in_step = node._kind in _IN_STEP and node._indexed and not replaces
    return in_step and all(map(_is_in_source_order, node.inputs))


def _of_item(function: Callable[[Any], Any], sample: Identified) -> Any:
    return function(sample.item)


def _cannot_follow(node: Operation[Any], advice: str) -> TypeError:
    return TypeError(
        f"an operation has needs_ids = True, but dataset ids do not pass {node._label()}. "
        f"{advice}; or keep an id in a field of the samples, and read that through other_fields."
    )
