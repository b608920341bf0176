"""WebDataset shards: tars in which the members that share a key are one sample."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial
from typing import Any, BinaryIO, TypeVar

import numpy as np

from spdl_nodes.io import FormatError
from spdl_nodes.io._names import pack_names, unpack_names
from spdl_nodes.sources.file_format import Arrays, FileFormat, Index, Layout, Record, Spans
from spdl_nodes.sources.opened_file import OpenedFile
from spdl_nodes.sources.tar_format import last_names, scan_members, stream_members
from spdl_nodes.sources.webdataset_stream import Neighbours, whole_samples, withheld

V = TypeVar("V")

KEY = "__key__"
_SPLITS = {"first": r"((?:.*/)?[^./]+)\.([^/]+)", "last": r"(.*[^/])\.([^./]+)"}
# Hidden files, among them macOS's `._*`, and folders like `__MACOSX` and the format's `__meta__`.
_NOT_DATA = re.compile(r"(?:\./)?(?:__MACOSX|__[^/]*__)/|(?:.*/)?\.[^/]*\Z", re.DOTALL)


class WebDatasetFormat(FileFormat):
    reader = "read_webdataset"

    def __init__(self, split: str | re.Pattern[str], max_bytes: int | None) -> None:
        super().__init__(max_bytes)
        if isinstance(split, str) and split in _SPLITS:
            self._split, self._name = re.compile(_SPLITS[split], re.DOTALL), split
        elif isinstance(split, re.Pattern) and isinstance(split.pattern, str) and split.groups == 2:
            self._split, self._name = split, f"{split.pattern} with flags {split.flags}"
        else:
            raise ValueError(
                "split must be 'first', 'last', or a compiled regular expression whose two groups "
                f"are a member's key and its field, got {split!r}"
            )

    def arguments(self) -> dict[str, Any]:
        return {"split": self._name}

    def scan(self, file: BinaryIO) -> Index:
        names, rows, damage = scan_members(file, self._is_data)
        keys: list[str] = []
        samples: list[dict[str, int]] = []
        latest: dict[str, dict[str, int]] = {}
        are_apart = False
        try:
            for key, members, _ in self._runs(_numbered(names, damage), from_start=True):
                # Plain `tar` lists a folder in any order, which parts a sample's members.
                if key in latest and latest[key].keys().isdisjoint(members):
                    latest[key].update(members)
                    are_apart = True
                else:
                    keys.append(key)
                    samples.append(members)
                    latest[key] = members
        except FormatError as error:
            damage = str(error)
            if are_apart or max(map(len, samples), default=0) == 1:
                keys, samples, damage = [], [], withheld(error)
        fields: dict[str, int] = {}
        arrays = {
            "fields_of_rows": np.array(
                [fields.setdefault(name, len(fields)) for each in samples for name in each], "<i4"
            ),
            "rows": rows[[number for each in samples for number in each.values()]],
            "sample_bounds": np.cumsum([0, *map(len, samples)], dtype=np.int64),
            **pack_names(keys, "keys"),
        }
        return Index(len(samples), {**arrays, **pack_names(fields, "fields")}, damage)

    def layout(self, arrays: Arrays) -> Layout:
        return _ShardLayout(arrays)

    def records(self, file: OpenedFile, resume: Any) -> Iterator[Record]:
        def runs_from(offset: int) -> Iterator[Neighbours]:
            members = stream_members(file, offset, self._is_data, self.max_bytes)
            return self._runs(members, from_start=not offset)

        def last_fields() -> set[str]:
            return set(filter(None, map(self._field_of, last_names(file))))

        for key, members, place in whole_samples(runs_from, last_fields, resume):
            yield {KEY: key, **members}, sum(map(len, members.values())), place

    def _field_of(self, name: str) -> str | None:
        match = None if _NOT_DATA.match(name) else self._split.fullmatch(name)
        return None if match is None or None in match.groups() else match[2].lower()

    def _is_data(self, name: str) -> bool:
        return self._field_of(name) is not None

    def _runs(
        self, members: Iterable[tuple[str, V, int]], from_start: bool
    ) -> Iterator[tuple[str, dict[str, V], int]]:
        """Yield the key, the fields and the end of each run of members that share a key.

        Damage loses the run before it, which may lack a member.
        """
        key, run_end, unmatched = "", 0, None
        run: dict[str, V] = {}
        for name, value, end in members:
            if _NOT_DATA.match(name):
                continue
            match = self._split.fullmatch(name)
            if match is None or None in match.groups():
                unmatched = name
                continue
            field = match[2].lower()
            if run and match[1] != key:
                yield key, run, run_end
                run = {}
            if field in run or field == KEY:
                raise FormatError(
                    f"member {name!r} gives sample {match[1]!r} a second {field!r}; give each "
                    "sample its own key, or choose another split="
                )
            key, run[field], run_end = match[1], value, end
        if run:
            yield key, run, run_end
        elif unmatched is not None and from_start:
            raise FormatError(
                f"no member has a key and an extension, as split={self._name!r} asks; one is named "
                f"{unmatched!r}. Choose another split=, or use sn.read_tar."
            )


def _numbered(names: list[str], damage: str | None) -> Iterator[tuple[str, int, int]]:
    for number, name in enumerate(names):
        yield name, number, 0
    if damage:
        raise FormatError(damage)


class _ShardLayout(Layout):
    def __init__(self, arrays: Arrays) -> None:
        self._keys, self._fields = (
            unpack_names(arrays, "keys"),
            unpack_names(arrays, "fields").all_names(),
        )
        self._bounds, self._rows = arrays["sample_bounds"], arrays["rows"]
        self._fields_of_rows = arrays["fields_of_rows"]

    def locate(
        self, number: int, dropped: Collection[str]
    ) -> tuple[Spans, Callable[[list[bytes]], Any]]:
        start, end = self._bounds[number : number + 2].tolist()
        fields = [self._fields[field] for field in self._fields_of_rows[start:end].tolist()]
        spans = self._rows[start:end].tolist()
        if dropped:
            spans = [span for span, name in zip(spans, fields, strict=True) if name not in dropped]
            fields = [name for name in fields if name not in dropped]
        return spans, partial(_sample, self._keys.name(number), fields)


def _sample(key: str, fields: list[str], parts: list[bytes]) -> dict[str, Any]:
    sample: dict[str, Any] = {KEY: key}
    sample.update(zip(fields, parts, strict=True))
    return sample
