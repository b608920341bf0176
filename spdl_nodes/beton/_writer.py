"""`write_beton`."""

import copy
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from itertools import chain, islice
from typing import Any, Literal

from tqdm.auto import tqdm

from spdl_nodes.beton._contents import is_page_size, row_type
from spdl_nodes.beton._fields import BuiltInField, Field
from spdl_nodes.beton._inference import infer_fields, is_reserved, not_a_sample
from spdl_nodes.beton._page_writer import PageWriter, is_built_in
from spdl_nodes.engine.errors import describe, one_of, whole_number
from spdl_nodes.nodes.node import Node
from spdl_nodes.nodes.source import source as as_node
from spdl_nodes.storage import saving

_MAX_NAME_BYTES, _MAX_FIELDS = 16, 65_535
_EMPTY = "the source gave no samples, so nothing was written"


def write_beton(
    path: str | os.PathLike[str],
    source: Iterable[Any] | Any,
    fields: Mapping[str, Field] | None = None,
    *,
    page_size: int | None = None,
    workers: int | Literal["auto"] = "auto",
    backend: Literal["thread", "process"] = "thread",
    on_error: Literal["raise", "skip"] = "raise",
    overwrite: bool = False,
    progress: bool = True,
) -> int:
    """Write one epoch of `source` in FFCV's format, in its order, and return how many samples.

    The file appears only once it is whole. See docs/beton.md.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     write_beton(f"{folder}/a.beton", [{"x": 1, "text": "a"}], progress=False)
    ...     list(sn.read_beton(f"{folder}/a.beton"))
    1
    [{'x': 1, 'text': 'a'}]

    Args:
        path: A local file.
        source: A node, or what `sn.source` takes, of dicts, or of tuples in the order of `fields`.
        fields: The fields of `sn.beton` to store, by name. By default the first sample decides.
        page_size: A power of two from 2 MiB to 2 GiB. A sample must fit in one page. By default it
            is 8 MiB, or more if a sample needs it.
        workers: How many read and encode samples at once. The file does not depend on it.
        backend: Whether those are threads or processes.
        on_error: "skip" leaves out, and logs, the samples that a built-in field cannot store.
        overwrite: Replace a file of this name, which is otherwise an error.
        progress: Show a progress bar.
    """
    one_of("on_error", on_error, ("raise", "skip"))
    path, page_size = destination(path), checked_page_size(page_size)
    if not overwrite and os.path.lexists(path):
        raise FileExistsError(f"{path!r} exists; choose another name, or pass overwrite=True")
    fields, inferred = (None, True) if fields is None else (checked_fields(fields), False)
    with ExitStack() as stack:
        epoch = source.epoch if isinstance(source, Node) else 0
        node, count = as_node(copy.copy(source) if isinstance(source, Node) else source), None
        with suppress(TypeError):
            count = len(node)
        if node._as_operation()._is_endless():
            raise ValueError("the source never ends; end it with .take(n)")
        if fields is None:
            samples = _epoch_of(copy.copy(node), epoch, stack)
            if not (first := list(islice(samples, 1))):
                raise ValueError(_EMPTY)
            fields = checked_fields(infer_fields(first[0]))
            if node._as_operation()._indexed:
                stack.close()
            else:  # It may not be able to start again.
                node, epoch = as_node(chain(first, samples)), 0
        prepare = Preparer(fields, takes_all=inferred)
        graph = node.enumerate().map(
            prepare, workers=workers, backend=backend, on_error=on_error, name="encode"
        )
        return write_prepared(
            path, fields, _epoch_of(graph, epoch, stack), count, page_size, progress
        )


def _epoch_of(node: Node[Any], epoch: int, stack: ExitStack) -> Iterator[Any]:
    stack.enter_context(node).set_epoch(epoch)
    return iter(node)


def destination(path: str | os.PathLike[str]) -> str:
    if os.path.isdir(local := saving.local_destination(path)):
        raise IsADirectoryError(f"{local!r} is a folder; give the name of the file to write")
    return local


def checked_page_size(page_size: int | None) -> int | None:
    if page_size is not None and not is_page_size(
        page_size := whole_number("page_size", page_size)
    ):
        raise ValueError(f"page_size must be a power of two from 2 MiB to 2 GiB, got {page_size}")
    return page_size


def checked_fields(fields: Any) -> dict[str, Field]:
    if not isinstance(fields, Mapping) or not 1 <= len(fields) <= _MAX_FIELDS:
        raise ValueError(
            f"a file needs a dict of 1 to {_MAX_FIELDS} fields, got {describe(fields)}"
        )
    for name, field in fields.items():
        is_plain = isinstance(name, str) and name.isascii() and "\0" not in name
        if not is_plain or not 1 <= len(name) <= _MAX_NAME_BYTES:
            raise ValueError(
                f"the format limits a field's name to 1 to {_MAX_NAME_BYTES} ASCII characters; "
                f"rename {describe(name)}"
            )
        if not isinstance(field, Field):
            raise TypeError(
                f"fields[{name!r}] must be a field, like sn.beton.IntField(), got {describe(field)}"
            )
    row_type(fields.values())
    return dict(fields)


class Preparer:
    """The workers' part: turns a numbered sample into what `PageWriter.add` takes."""

    def __init__(self, fields: Mapping[str, Field], takes_all: bool = False) -> None:
        """With `takes_all`, a value that has no field is an error."""
        self._takes_all = takes_all
        self._fields = {
            name: field if isinstance(field, BuiltInField) and is_built_in(field) else None
            for name, field in fields.items()
        }

    def __call__(self, numbered: tuple[int, Any]) -> list[Any]:
        number, sample = numbered
        prepared = []
        for (name, field), value in zip(self._fields.items(), self._values(sample), strict=True):
            try:
                prepared.append(value if field is None else field._prepare(value, number))
            except Exception as error:
                error.add_note(f"Raised in field {name!r} of sample {number}, {describe(value)}.")
                raise
        return prepared

    def _values(self, sample: Any) -> Sequence[Any]:
        names = list(self._fields)
        if isinstance(sample, Mapping):
            if missing := [name for name in names if name not in sample]:
                raise KeyError(f"the sample lacks the field {missing[0]!r}; it has {list(sample)}")
            extra = [name for name in sample if name not in names and not is_reserved(name)]
            if extra and self._takes_all:
                raise KeyError(
                    f"the sample has a field {extra[0]!r} that the first one lacks; give it to "
                    "all samples, or name those to store in fields="
                )
            return [sample[name] for name in names]
        if not isinstance(sample, tuple | list):
            raise not_a_sample(sample)
        if len(sample) < len(names) or (len(sample) > len(names) and self._takes_all):
            raise ValueError(f"the sample has {len(sample)} values for the fields {names}")
        return sample[: len(names)]


def write_prepared(
    path: str,
    fields: Mapping[str, Field],
    samples: Iterable[Sequence[Any]],
    count: int | None,
    page_size: int | None,
    progress: bool,
) -> int:
    title = f"Writing {os.path.basename(path)}"
    with saving.written_beside(path) as file:
        with tqdm(total=count, desc=title, unit=" samples", disable=not progress) as bar:
            writer = PageWriter(file, fields, count, page_size)
            for values in samples:
                writer.add(values)
                bar.update()
        if not writer.count:
            raise ValueError(_EMPTY)
        writer.finish()
        saving.flush_to_disk(file)
        file.close()
        os.replace(file.name, path)
    return writer.count
