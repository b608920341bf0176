"""What `pack` takes for a document, and how it lays pieces of documents out in a row."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from spdl_nodes.engine.errors import describe, whole_number
from spdl_nodes.nodes.token_fields import IGNORED_LABEL, checked_fills, token_field

_ALWAYS_CARRIED = {"labels": IGNORED_LABEL, "loss_mask": 0}
_OUTPUTS = ("tokens", "positions", "document_ids")


class Piece(NamedTuple):
    """A stretch of a document. `stop` is one past its arrays' end if it includes the eos."""

    columns: dict[str, NDArray[Any]]
    start: int
    stop: int

    @property
    def size(self) -> int:
        return self.stop - self.start


class Layout:
    def __init__(self, length: int, eos: Any, pad: Any, key: Any, fields: Any) -> None:
        self.length, self.key = whole_number("length", length, least=1), key
        self.eos = None if eos is None else whole_number("eos", eos, least=None)
        self._pad = whole_number("pad", pad, least=None)
        self._counting = np.arange(self.length)
        self._required = checked_fills(fields)
        if clashes := [name for name in self._required if name in _OUTPUTS]:
            raise ValueError(f"fields cannot have {clashes[0]!r}, which pack makes itself")
        self._fills = {"tokens": self._pad, **_ALWAYS_CARRIED, **self._required}

    def document(self, item: Any) -> Piece:
        """Return all of `item`, without copying its arrays."""
        if isinstance(item, Mapping):
            key = token_field(item, self.key)
            if key is None:
                raise KeyError(
                    f"pack found no field 'tokens' or 'input_ids' among {list(item)}; tokenize "
                    "before it, or name the field with key="
                )
            columns = {"tokens": _column(key, item[key], "iu")}
            if "attention_mask" in item and not np.asarray(item["attention_mask"]).all():
                raise ValueError(
                    "this document's attention_mask shows that it is padded, and the padding would "
                    "be packed as tokens; tokenise without padding"
                )
            carried = [name for name in _ALWAYS_CARRIED if name in item and name != key]
            for name in (*carried, *self._required):
                columns[name] = column = _column(name, item[name], "iubf")
                if len(column) != len(columns["tokens"]):
                    raise ValueError(
                        f"the field {name!r} has {len(column)} values for "
                        f"{len(columns['tokens'])} tokens, and pack needs one for each"
                    )
        elif self._required:
            raise TypeError(f"pack was given fields=, so items must be dicts, not {describe(item)}")
        else:
            columns = {"tokens": _column(None, item if self.key is None else item[self.key], "iu")}
        return Piece(columns, 0, len(columns["tokens"]) + (self.eos is not None))

    def row(self, pieces: list[Piece]) -> dict[str, torch.Tensor]:
        positions, ids = np.zeros(self.length, np.int64), np.zeros(self.length, np.int64)
        end = 0
        for number, (_, start, stop) in enumerate(pieces, 1):
            at, end = end, end + stop - start
            positions[at:end], ids[at:end] = self._counting[: end - at], number
        row = {name: self._joined(name, pieces) for name in pieces[0].columns}
        row.update(positions=positions, document_ids=ids)
        return {name: torch.from_numpy(array) for name, array in row.items()}

    def _joined(self, name: str, pieces: list[Piece]) -> NDArray[Any]:
        joined, at = np.full(self.length, self._fills[name], self._dtype(name, pieces)), 0
        for columns, start, stop in pieces:
            column = columns[name]
            part = column[start:stop]
            joined[at : at + len(part)] = part
            at += stop - start
            if stop > len(column):
                joined[at - 1] = self._at_eos(name, column)
        return joined

    def _dtype(self, name: str, pieces: list[Piece]) -> Any:
        if name == "tokens":
            return np.int64
        kinds = {piece.columns[name].dtype.kind for piece in pieces if len(piece.columns[name])}
        if "f" in kinds or isinstance(self._fills[name], float):
            return np.float32
        return bool if kinds == {"b"} and self._fills[name] in (0, 1) else np.int64

    def _at_eos(self, name: str, column: NDArray[Any]) -> Any:
        """The eos counts for the loss just if the token before it does."""
        if name == "tokens":
            return self.eos
        last = column[-1].item() if len(column) else self._fills[name]
        return (
            self.eos
            if name == "labels" and last not in (IGNORED_LABEL, self._fills[name])
            else last
        )


def _column(name: Any, value: Any, kinds: str) -> NDArray[Any]:
    array = value.numpy(force=True) if isinstance(value, torch.Tensor) else np.asarray(value)
    if array.ndim == 1 and (array.dtype.kind in kinds or not array.size):
        return array
    what = "a document" if name is None else f"the field {name!r}"
    wanted = "token ids" if kinds == "iu" else "numbers, one for each token"
    advice = "; put .tokenize() before it" if array.dtype.kind in "SU" else ""
    if array.ndim > 1:
        advice = "; put .pack() before .batch(), or flatten it"
    raise TypeError(
        f"pack needs {what} as a flat sequence of {wanted}, got {describe(value)}{advice}"
    )
