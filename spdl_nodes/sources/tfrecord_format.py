"""The records of a TFRecord file."""

from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, BinaryIO

import numpy as np

from spdl_nodes.engine.errors import describe
from spdl_nodes.io import FormatError
from spdl_nodes.io._tfrecord import (
    HEADER_BYTES,
    TRAILER_BYTES,
    detect_tfrecord_compression,
    index_tfrecord,
    parse_example,
    read_record,
    stream_tfrecord,
)
from spdl_nodes.sources.file_format import Arrays, FileFormat, Index, Layout, Record, Spans
from spdl_nodes.sources.opened_file import OpenedFile

#: What a feature must be stored as, to give one value of each type.
_STORED_AS = {bytes: "bytes", str: "bytes", int: "int64", float: "float32"}


class TFRecordFormat(FileFormat):
    reader = "read_tfrecord"
    checks_records = True

    def __init__(
        self, features: Mapping[str, type] | None, parse: bool, max_bytes: int | None
    ) -> None:
        super().__init__(max_bytes)
        if features is not None:
            kinds = (*_STORED_AS, list)
            if not isinstance(features, Mapping) or any(k not in kinds for k in features.values()):
                raise TypeError(
                    "features must map names to bytes, str, int or float for one value, or to "
                    f"list for any number, got {describe(features)}"
                )
            if not parse:
                raise ValueError("features= needs parse=True")
        self._features, self._parse = None if features is None else dict(features), bool(parse)

    def decoding(self) -> object:
        return self.max_bytes, self._features, self._parse

    def compression(self, head: bytes) -> str | None:
        return detect_tfrecord_compression(head)

    def scan(self, file: BinaryIO) -> Index:
        index = index_tfrecord(file)
        rows = np.stack([index.offsets, index.sizes], axis=1)
        return Index(len(index), {"rows": rows}, index.damage)

    def layout(self, arrays: Arrays) -> Layout:
        return _RecordLayout(arrays, self._item)

    def records(self, file: OpenedFile, resume: int | None) -> Iterator[Record]:
        offset = resume or 0
        for data, end in stream_tfrecord(file.at(offset), offset, max_bytes=self.max_bytes):
            yield self._item(data, offset), len(data), end
            offset = end

    def _item(self, data: bytes | memoryview, offset: int) -> Any:
        if not self._parse:
            return bytes(data)
        try:
            example = parse_example(data)
        except FormatError as error:
            raise FormatError(
                f"the record at offset {offset} is no tf.train.Example; for its bytes, pass "
                f"parse=False. {error}"
            ) from None
        if self._features is None:
            return {name: _owned(values) for name, values in example.items()}
        return {
            name: _feature(example, name, kind, offset) for name, kind in self._features.items()
        }


def _owned(values: Any) -> Any:
    if isinstance(values, list):
        return list(map(bytes, values))
    return values if values.flags.writeable else values.copy()


def _feature(example: dict[str, Any], name: str, kind: type, offset: int) -> Any:
    subject = f"the record at offset {offset}"
    if name not in example:
        raise FormatError(f"{subject} has no feature {name!r}, only {sorted(example)}")
    values = example[name]
    if kind is list:
        return _owned(values)
    stored_as = "bytes" if isinstance(values, list) else values.dtype.name
    if (len(values), stored_as) != (1, _STORED_AS[kind]):
        raise FormatError(
            f"{subject} has {len(values)} of {stored_as} in feature {name!r}, not one "
            f"{kind.__name__}; ask for list to get whatever is stored"
        )
    try:
        return str(values[0], "utf-8") if kind is str else kind(values[0])
    except UnicodeDecodeError:
        raise FormatError(f"{subject} has no UTF-8 in feature {name!r}; ask for bytes") from None


class _RecordLayout(Layout):
    def __init__(self, arrays: Arrays, item: Callable[[memoryview, int], Any]) -> None:
        self._rows, self._item = arrays["rows"], item

    def locate(
        self, number: int, dropped: Collection[str]
    ) -> tuple[Spans, Callable[[list[bytes]], Any]]:
        offset, size = self._rows[number].tolist()

        def check(parts: list[bytes]) -> Any:
            data = read_record(parts[0], offset, size, base=offset)
            return self._item(data, offset - HEADER_BYTES)

        return [(offset, size + TRAILER_BYTES)], check
