"""What a reader tells the file sources about its format. See docs/architecture.md.

Worker processes import formats, so a module that holds one should not import torch.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple, TypeAlias

from numpy.typing import NDArray

from spdl_nodes.engine.errors import PipelineFailure, whole_number
from spdl_nodes.io import FormatError
from spdl_nodes.io._compression import detect_compression

if TYPE_CHECKING:
    from spdl_nodes.sources.opened_file import OpenedFile

Arrays: TypeAlias = dict[str, NDArray[Any]]
#: `(offset, size)` in a file.
Spans: TypeAlias = Sequence[Sequence[int]]
#: An item, about how many bytes it holds, and the plain data from which to resume after it.
Record: TypeAlias = tuple[Any, int, Any]


class Skipped(NamedTuple):
    """Stands for the item of a bad record, after which the file goes on."""

    error: Exception


class Parsed(NamedTuple):
    """Items that follow each other in a file."""

    items: list[Any]
    #: Gives the place from which to resume after `items[i]`.
    resume_after: Callable[[int], Any]


class Bundle(ABC):
    """Stands for the items of many small records, which the consumer's thread makes at once."""

    @abstractmethod
    def parse(self) -> Iterator[Parsed | Skipped]:
        """Give them in order. An error follows the items before it."""


@dataclass(frozen=True)
class Index:
    """Where one file's records are."""

    count: int
    arrays: Arrays
    #: Why the records end early, if they do.
    damage: str | None = None


class Layout(ABC):
    """Finds the records of one indexed file. Many threads call it at once."""

    @abstractmethod
    def locate(
        self, number: int, dropped: Collection[str]
    ) -> tuple[Spans, Callable[[list[bytes]], Any]]:
        """Return the parts of the file to read, and what makes the item of their bytes.

        Nobody will look at the fields in `dropped`, so the item may lack them.
        """

    def attach(self, name: str) -> None:  # noqa: B027
        """Learn the file's name, before any other call."""

    def skipped(self) -> Iterator[tuple[int, Exception]]:
        """Give the bad records that the index leaves out: the next good one's number, and why."""
        return iter(())


class RunLayout(Layout):
    """For records so small that they are best read many at a time."""

    @abstractmethod
    def locate_run(self, numbers: list[int]) -> tuple[Spans, Callable[[list[bytes]], list[Any]]]:
        """Like `locate`, for sorted `numbers`, which may repeat. It makes a list of the items."""

    def locate(
        self, number: int, dropped: Collection[str]
    ) -> tuple[Spans, Callable[[list[bytes]], Any]]:
        spans, make = self.locate_run([number])
        return spans, lambda parts: make(parts)[0]


class FileFormat(ABC):
    """A format with its options. It pickles."""

    #: The name of the function that users call.
    reader: str
    #: Raise it when `scan` changes what it gives, so that cached indexes are built again.
    index_version = 1
    #: Making an item can find damage that `scan` does not.
    checks_records = False
    #: It leaves out bad records by itself: `scan` from the index, and `records` as `Skipped`.
    skips_records = False
    #: Its layouts are `RunLayout`s, and it streams `Bundle`s.
    has_small_records = False

    def __init__(self, max_bytes: int | None = None) -> None:
        #: The most that one record may inflate to, if not the parsers' default.
        self.max_bytes = None if max_bytes is None else whole_number("max_bytes", max_bytes)

    def arguments(self) -> dict[str, Any]:
        """Return the options that decide which records a file has, for states and indexes."""
        return {}

    def decoding(self) -> object:
        """Return the other options, which decide only whether a record can be made an item."""
        return self.max_bytes

    def nothing_chosen(self, names: Sequence[str]) -> Exception | None:
        """Return the error for files that give no record, if the options are the likely cause."""
        return None

    def compression(self, head: bytes) -> str | None:
        """Name the compression of a file that starts with `head`."""
        return detect_compression(head)

    @abstractmethod
    def scan(self, file: BinaryIO) -> Index:
        """Index a local, uncompressed file. Damage goes in the result, or raises `FormatError`.

        Read it rather than map it: it may be cut meanwhile.
        """

    @abstractmethod
    def layout(self, arrays: Arrays) -> Layout:
        """Wrap what `scan` gave, in constant time. The arrays are read-only."""

    @abstractmethod
    def records(self, file: "OpenedFile", resume: Any) -> Iterator[Record]:
        """Stream the same items: all if `resume` is None, else those after the record with it."""


def naming(error: Exception, name: str) -> Exception:
    """Return a parser's error with its file's name in the message. Others have it already."""
    if not isinstance(error, FormatError) or str(error).startswith(f"{name}: "):
        return error
    return FormatError(f"{name}: {error}").with_traceback(error.__traceback__)


def unreadable(reader: str, errors: Sequence[Exception]) -> PipelineFailure:
    """Return the error for files of which `on_error="skip"` has left nothing."""
    return PipelineFailure(f"{reader} found no record: its files cannot be read", errors[-10:])
