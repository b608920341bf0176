"""The source of a loader's graph."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from spdl_nodes.beton._reader import BetonReader
from spdl_nodes.engine.run import Run

#: A sample's only field.
NUMBER = "number"


@dataclass(eq=False)
class _AsSample:
    name: str

    def __call__(self, number: int) -> dict[str, int]:
        return {NUMBER: number}

    def read_run(
        self, numbers: Sequence[int], dropped: Collection[str]
    ) -> tuple[list[Any], Exception | None]:
        return [{NUMBER: number} for number in numbers], None


class SampleNumbers(BetonReader):
    """Reads nothing: decoders take a whole run of numbers, which spares them work for each."""

    def __init__(self, reader: BetonReader) -> None:
        super().__init__(reader, maps=False)
        #: `fields` takes dicts.
        self.as_dicts = False

    def _bind(self, run: Run) -> None:
        super()._bind(run)
        self._read = _AsSample(self._label()) if self.as_dicts else None


def with_dicts(node: Any) -> Any:
    """For `Operation._rebuilt`."""
    if isinstance(node, SampleNumbers):
        node.as_dicts = True
    return node
