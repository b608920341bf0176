"""The samples of a `.beton`. Worker processes import this module, so it does not import torch."""

from collections.abc import Callable, Collection, Iterator
from functools import partial
from typing import Any, BinaryIO

import numpy as np

from spdl_nodes.beton._contents import (
    UNCLAIMED,
    Contents,
    FieldClasses,
    parse_fields,
    read_at,
    read_contents,
    row_type,
)
from spdl_nodes.beton._image_field import RAW, RGBImageField
from spdl_nodes.io import FormatError
from spdl_nodes.sources.file_format import Arrays, FileFormat, Index, Layout, Record, Spans
from spdl_nodes.sources.opened_file import OpenedFile


class BetonFormat(FileFormat):
    reader = "read_beton"
    checks_records = True

    def __init__(self, custom: FieldClasses) -> None:
        super().__init__()
        self._custom = custom

    def arguments(self) -> dict[str, Any]:
        names = {name: kind.__qualname__ for name, kind in sorted(self._custom.items())}
        return {"custom_fields": names} if names else {}

    def scan(self, file: BinaryIO) -> Index:
        contents = read_contents(file, self._custom)
        arrays: Arrays = {
            "head": np.frombuffer(contents.head, np.uint8),
            "rows": contents.rows.view(np.uint8),
            "blobs": contents.blobs,
            "firsts": contents.firsts,
        }
        return Index(len(contents.rows), arrays, contents.damage)

    def layout(self, arrays: Arrays) -> "BetonLayout":
        head = arrays["head"].tobytes()
        fields = parse_fields(head, self._custom)
        dtype = row_type(fields.values())
        if len(arrays["rows"]) != dtype.itemsize * (len(arrays["firsts"]) - 1):
            raise FormatError("its custom fields are not those that it was written with")
        rows = arrays["rows"].view(dtype)
        return BetonLayout(Contents(head, fields, rows, arrays["blobs"], arrays["firsts"]))

    def records(self, file: OpenedFile, resume: int | None) -> Iterator[Record]:
        with file.seekable() as source:
            contents = read_contents(source, self._custom)
            layout = BetonLayout(contents)
            for number in range(resume or 0, len(contents.rows)):
                spans, make = layout.locate(number, ())
                parts = [bytes(read_at(source, *span)) for span in spans]
                yield make(parts), contents.rows.itemsize + sum(map(len, parts)), number + 1
        if contents.damage:
            raise FormatError(contents.damage)


class _Blobs(dict[int, Any]):
    """One sample's, by pointer."""

    def __missing__(self, pointer: int) -> Any:
        raise FormatError(f"it points to byte {pointer}, where the sample has no data")


class BetonLayout(Layout):
    def __init__(self, contents: Contents, mapping: memoryview | None = None) -> None:
        """Given the file's `mapping`, it lends raw images as views of that, and reads the rest."""
        self.contents, self._mapping = contents, mapping
        self._names = list(contents.fields)
        self._columns = [
            (name, field.decode, contents.rows[f"f{number}"])
            for number, (name, field) in enumerate(contents.fields.items())
        ]
        self._modes = {
            number: contents.rows[f"f{number}"]["mode"]
            for number, field in enumerate(contents.fields.values())
            if type(field) is RGBImageField and mapping is not None
        }

    def locate(
        self, number: int, dropped: Collection[str]
    ) -> tuple[Spans, Callable[[list[bytes]], Any]]:
        contents, spans, lent = self.contents, [], _Blobs()
        first, end = contents.firsts[number : number + 2].tolist()
        for pointer, size, owner in contents.blobs[first:end].tolist():
            if owner != UNCLAIMED and self._names[owner] in dropped:
                continue
            if owner in self._modes and self._modes[owner][number] == RAW:
                assert self._mapping is not None
                lent[pointer] = self._mapping[pointer : pointer + size]
            else:
                spans.append((pointer, size))
        return spans, partial(self._sample, number, dropped, spans, lent)

    def _sample(
        self, number: int, dropped: Collection[str], spans: Spans, blobs: _Blobs, parts: list[bytes]
    ) -> dict[str, Any]:
        for (pointer, _), part in zip(spans, parts, strict=True):
            blobs[pointer] = part
        sample, read = {}, blobs.__getitem__
        for name, decode, entries in self._columns:
            if name not in dropped:
                try:
                    sample[name] = decode(entries[number], read)
                except FormatError as error:
                    raise FormatError(
                        f"field {name!r} of sample {number} is damaged: {error}; fetch or write "
                        "the file again"
                    ) from None
        return sample
