"""Everything in a `.beton` but its blobs, read and checked. See docs/stored_formats.md."""

import os
import struct
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from spdl_nodes.beton._array_fields import NDArrayField, TorchTensorField
from spdl_nodes.beton._fields import (
    CUSTOM,
    BuiltInField,
    BytesField,
    Field,
    FloatField,
    IntField,
    JSONField,
    type_id,
)
from spdl_nodes.beton._image_field import RGBImageField
from spdl_nodes.engine.errors import describe
from spdl_nodes.io import FormatError

VERSION = 2
#: The version, the number of fields, the page size, the number of samples, and where the table is.
HEADER = struct.Struct("<HHIQQ")
#: A field's type, name and arguments.
DESCRIPTOR = struct.Struct("<B16s1024s")
ALLOCATION = np.dtype([("sample_id", "<u8"), ("ptr", "<u8"), ("size", "<u8")])
MIN_PAGE_SIZE, MAX_PAGE_SIZE = 1 << 21, 1 << 31

FieldClasses: TypeAlias = Mapping[str, type[Field]]

_BUILT_IN: dict[int, type[BuiltInField]] = {
    kind._type_id: kind
    for kind in (
        FloatField,
        IntField,
        RGBImageField,
        BytesField,
        NDArrayField,
        JSONField,
        TorchTensorField,
    )
}
_FIX = "fetch or write the file again"
# A smaller mismatch is cheap to read, and then the error can name the sample.
_SLACK = 1 << 20
#: The owner of a blob that no built-in field points to.
UNCLAIMED = -1


@dataclass(frozen=True)
class Contents:
    #: The header and the descriptors, as stored.
    head: bytes
    fields: dict[str, Field]
    #: The sound rows, with the columns "f0", "f1" and so on.
    rows: NDArray[Any]
    #: `(pointer, size, field number)` of each blob, by sample.
    blobs: NDArray[np.int64]
    #: Where each sample's blobs begin in that, and then their end.
    firsts: NDArray[np.int64]
    #: Why the rows end early, if they do.
    damage: str | None = None

    @property
    def page_size(self) -> int:
        return int(HEADER.unpack_from(self.head)[2])

    def page_numbers(self) -> NDArray[np.int64]:
        """Return each sample's page. Without blobs, that is the page of its row."""
        places = np.arange(len(self.rows)) * self.rows.itemsize
        has_blobs = self.firsts[:-1] < self.firsts[1:]
        places[has_blobs] = self.blobs[self.firsts[:-1][has_blobs], 0]
        return places // self.page_size


def checked_classes(custom_fields: Any) -> dict[str, type[Field]]:
    classes = {
        name: kind if isinstance(kind, type) else type(kind)
        for name, kind in dict(custom_fields or {}).items()
    }
    for name, kind in classes.items():
        if not issubclass(kind, Field):
            raise TypeError(f"custom_fields[{name!r}] must be a subclass of Field, got {kind}")
    return classes


def is_page_size(size: int) -> bool:
    return MIN_PAGE_SIZE <= size <= MAX_PAGE_SIZE and size.bit_count() == 1


def row_type(fields: Iterable[Field]) -> np.dtype[Any]:
    dtype = np.dtype([("", field.metadata_type) for field in fields], align=True)
    if dtype.hasobject or not dtype.itemsize:
        raise TypeError(f"a field's metadata_type must be plain data, and a row would be {dtype}")
    return dtype


def read_contents(file: Any, custom: FieldClasses) -> Contents:
    """Nothing is allocated before the file is known to be long enough to hold it."""
    end = file.seek(0, os.SEEK_END)
    if end < HEADER.size:
        raise FormatError(f"it has {end} bytes, too few for a .beton; {_FIX}")
    header = read_at(file, 0, HEADER.size)
    version, field_count, page_size, count, table_at = HEADER.unpack(header)
    if version != VERSION or not field_count or not is_page_size(page_size):
        raise FormatError(
            f"it is not a .beton of version {VERSION}: its header gives version {version}, "
            f"{field_count} fields and pages of {page_size} bytes; check the path, or {_FIX}"
        )
    rows_at = HEADER.size + field_count * DESCRIPTOR.size
    if table_at < rows_at:
        raise FormatError(f"it has no allocation table, so its writer did not finish; {_FIX}")
    if table_at > end or (end - table_at) % ALLOCATION.itemsize:
        raise FormatError(
            f"it is cut off or damaged: it has {end} bytes, and its allocation table should run "
            f"from byte {table_at} to the end; {_FIX}"
        )
    head = bytes(read_at(file, 0, rows_at))
    fields = parse_fields(head, custom)
    dtype = row_type(fields.values())
    rows_end = rows_at + count * dtype.itemsize
    is_padded = end > table_at or table_at % page_size == 0
    if rows_end > table_at or (rows_end < table_at and not is_padded):
        raise FormatError(f"its header's {count} samples do not match its size; {_FIX}")
    _check_counts(fields, count, (end - table_at) // ALLOCATION.itemsize)
    rows = np.frombuffer(read_at(file, rows_at, rows_end - rows_at), dtype)
    table = np.frombuffer(read_at(file, table_at, end - table_at), ALLOCATION)
    return _matched(head, fields, rows, table, range(rows_end, table_at))


def _check_counts(fields: dict[str, Field], samples: int, blobs: int) -> None:
    """In a large file, one wrong number in the header would have most of it read into memory."""
    built_in = [field for field in fields.values() if type_id(field) != CUSTOM]
    with_blobs = sum(not isinstance(field, IntField | FloatField) for field in built_in)
    surplus = blobs - samples * with_blobs
    if surplus < -_SLACK or (surplus > _SLACK and len(built_in) == len(fields)):
        raise FormatError(f"its {samples} samples do not match its table of {blobs} blobs; {_FIX}")


def read_at(file: Any, offset: int, size: int) -> bytearray:
    file.seek(offset)
    data, done = bytearray(size), 0
    while done < size:
        if not (count := file.readinto(memoryview(data)[done:])):
            raise FormatError(f"it is cut off at byte {offset + done}; {_FIX}")
        done += count
    return data


def parse_fields(head: bytes, custom: FieldClasses) -> dict[str, Field]:
    fields: dict[str, Field] = {}
    for kind, padded, arguments in DESCRIPTOR.iter_unpack(head[HEADER.size :]):
        name = padded.partition(b"\0")[0].decode("latin-1")
        if name in fields or not name.isascii():
            raise FormatError(f"the field name {name!r} is damaged or comes twice; {_FIX}")
        if kind == CUSTOM and name not in custom:
            raise FormatError(
                f"field {name!r} is of a custom kind, which the file does not describe; pass its "
                f"class, as custom_fields={{{name!r}: MyField}}"
            )
        if kind != CUSTOM and kind not in _BUILT_IN:
            raise FormatError(f"field {name!r} has the unknown type {kind}; {_FIX}")
        try:
            maker = custom.get(name) or _BUILT_IN[kind]
            fields[name] = maker.from_binary(np.frombuffer(arguments, np.uint8))
        except FormatError as error:
            raise FormatError(f"field {name!r} is damaged: {error}; {_FIX}") from None
    return fields


def _matched(
    head: bytes, fields: dict[str, Field], rows: NDArray[Any], table: NDArray[Any], data: range
) -> Contents:
    """Check the rows against the table, so that one changed number in either is found."""
    table = _one_for_each_pointer(table)
    if len(table) and table["sample_id"].max() >= len(rows):
        raise FormatError(f"its allocation table names more than its {len(rows)} samples; {_FIX}")
    samples, pointers, sizes = (
        np.ascontiguousarray(table[name]) for name in table.dtype.names or ()
    )
    room = np.uint64(data.stop) - np.minimum(pointers, data.stop)
    outside = (sizes > 0) & ((pointers < data.start) | (sizes > room))
    sound, damage = len(rows), None
    if outside.any():
        sound = int(samples[outside].min())
        damage = f"sample {sound} has data outside the file's pages; {_FIX}"
    owners = np.full(len(table), UNCLAIMED)
    for number, (name, field) in enumerate(fields.items()):
        column = rows[f"f{number}"]
        if type_id(field) == CUSTOM or not isinstance(field, BuiltInField):
            continue
        if (wanted := field._pointers(column)) is None:
            continue
        expected, found = field._sizes(column), np.zeros(len(rows), bool)
        if len(table):
            at = np.minimum(np.searchsorted(pointers, wanted), len(table) - 1)
            found = (pointers[at] == wanted) & (samples[at] == np.arange(len(rows), dtype="u8"))
            found &= (expected == -1) | ((expected > 0) & (sizes[at] == expected.astype("u8")))
            owners[at[found]] = number
        if (wrong := np.flatnonzero(~found[:sound] & (expected[:sound] != 0))).size:
            sound = int(wrong[0])
            damage = (
                f"field {name!r} of sample {sound} is {describe(column[sound].item())}, which "
                f"does not match the allocation table; the file is cut off or damaged, so {_FIX}"
            )
    has_custom = any(type_id(field) == CUSTOM for field in fields.values())
    kept = np.flatnonzero(
        (samples < sound) & (pointers <= data.stop) & (has_custom | (owners >= 0))
    )
    kept = kept[np.argsort(samples[kept], kind="stable")]
    blobs = np.stack([pointers[kept].view("i8"), sizes[kept].view("i8"), owners[kept]], axis=1)
    counts = np.bincount(samples[kept].view("i8"), minlength=sound)
    return Contents(
        head, fields, rows[:sound], blobs, np.concatenate([[0], counts.cumsum()]), damage
    )


def _one_for_each_pointer(table: NDArray[Any]) -> NDArray[Any]:
    """Sort by pointer. FFCV gives an empty blob the pointer of the next, so the largest counts."""
    order = np.lexsort((table["size"] > 0, table["ptr"]))
    pointers = table["ptr"][order]
    is_last = np.ones(len(table), bool)
    is_last[:-1] = pointers[:-1] != pointers[1:]
    return table.take(order[is_last])
