"""The kinds of tokenizer, behind one interface."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from spdl_nodes.engine.errors import describe
from spdl_nodes.io._extras import require
from spdl_nodes.io._native_text import int64_bytes
from spdl_nodes.text._pool import guard_forks


class Encoder:
    releases_gil: ClassVar[bool] = False

    def encode(self, texts: list[Any]) -> list[Any]:
        raise NotImplementedError

    def decode(self, ids: list[int]) -> str:
        raise NotImplementedError

    def vocab(self) -> Mapping[str, int]:
        raise NotImplementedError


def as_text(value: Any) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, bytes | bytearray | memoryview):
        return str(value, "utf-8")
    # The library would take a list of two texts for a pair, and join them.
    advice = "; put .tokenize() before .batch()" if isinstance(value, list) else ""
    raise TypeError(f"a tokenizer takes a str or UTF-8 bytes, got {describe(value)}{advice}")


def _as_array(ids: Sequence[int]) -> NDArray[np.int64]:
    # This runs under the GIL for every token, and `np.array` takes several times as long.
    return np.frombuffer(int64_bytes(ids), np.int64)


def _utf8(text: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(
            f"the text has half a surrogate pair, {text[error.start]!r}, at character "
            f"{error.start}. Repair it by text.encode(errors='replace').decode(), or leave such "
            "texts out with on_error='skip'."
        ) from None


class Native(Encoder):
    """A `tokenizers.Tokenizer`, which it takes for its own."""

    releases_gil = True

    def __init__(
        self, tokenizer: Any, add_special: bool, split_special: bool, max_length: int | None
    ) -> None:
        # A file keeps the settings of the last call before it was saved.
        tokenizer.no_padding()
        tokenizer.no_truncation()
        if getattr(tokenizer.model, "dropout", None):  # Its draws take no seed.
            tokenizer.model.dropout = None
        if max_length is not None:
            added = tokenizer.num_special_tokens_to_add(False) if add_special else 0
            if max_length <= added:
                raise ValueError(
                    f"max_length must be above the {added} special tokens added, got {max_length}"
                )
            tokenizer.enable_truncation(max_length)
        tokenizer.encode_special_tokens = split_special
        self._tokenizer, self._options = tokenizer, (add_special, split_special, max_length)
        guard_forks()

    def __reduce__(self) -> tuple[Any, ...]:
        return Native, (self._tokenizer, *self._options)  # Its pickle lacks `split_special`.

    def encode(self, texts: list[Any]) -> list[Any]:
        texts = [as_text(text) for text in texts]
        try:
            found = self._tokenizer.encode_batch_fast(texts, add_special_tokens=self._options[0])
        except TypeError:
            for text in texts:
                _utf8(text)
            raise
        return [_as_array(encoding.ids) for encoding in found]

    def decode(self, ids: list[int]) -> str:
        return str(self._tokenizer.decode(ids, skip_special_tokens=False))

    def vocab(self) -> Mapping[str, int]:
        return dict(self._tokenizer.get_vocab())


def native_copy(tokenizer: Any) -> Any:
    """The user's own must keep its settings, and its later calls must not change ours."""
    library = require("tokenizers", "text")
    try:
        return library.Tokenizer.from_str(tokenizer.to_str())
    except Exception as error:
        error.add_note("A tokenizer with parts written in Python cannot be copied; use .map().")
        raise


class InPython(Encoder):
    """A tokenizer of transformers that is not built on `tokenizers`."""

    def __init__(
        self, tokenizer: Any, add_special: bool, split_special: bool, max_length: int | None
    ) -> None:
        self._tokenizer = copy.deepcopy(tokenizer)
        self._options = {
            "add_special_tokens": add_special,
            "split_special_tokens": split_special,
            "truncation": max_length is not None,
            "max_length": max_length,
            "verbose": False,
        }

    def encode(self, texts: list[Any]) -> list[Any]:
        found = (self._tokenizer(as_text(text), **self._options) for text in texts)
        return [_as_array(encoding["input_ids"]) for encoding in found]

    def decode(self, ids: list[int]) -> str:
        return str(self._tokenizer.decode(ids))

    def vocab(self) -> Mapping[str, int]:
        return dict(self._tokenizer.get_vocab())


class Bytes(Encoder):
    SPECIAL_IDS: ClassVar = {"eos": 256, "pad": 257}

    def __init__(self, max_length: int | None) -> None:
        self._max_length = max_length

    def encode(self, texts: list[Any]) -> list[Any]:
        data = (
            text if isinstance(text, bytes | bytearray | memoryview) else _utf8(as_text(text))
            for text in texts
        )
        return [np.frombuffer(each, np.uint8)[: self._max_length].astype(np.int64) for each in data]

    def decode(self, ids: list[int]) -> str:
        special = {number: f"<{role}>".encode() for role, number in self.SPECIAL_IDS.items()}
        return b"".join(special.get(each) or bytes([each]) for each in ids).decode(errors="replace")

    def vocab(self) -> Mapping[str, int]:
        special = {f"<{role}>": number for role, number in self.SPECIAL_IDS.items()}
        return {**{chr(n) if n < 128 else f"<0x{n:X}>": n for n in range(256)}, **special}


class Whitespace(Encoder):
    """Without a vocabulary it gives the words themselves."""

    def __init__(self, vocab: Any, unknown: str | None, max_length: int | None) -> None:
        self._ids = None if vocab is None else _checked_vocab(vocab)
        if unknown is not None and unknown not in self.vocab():
            raise ValueError(f"unknown={unknown!r} must be a word of vocab=")
        self._unknown, self._max_length = self.vocab().get(unknown or ""), max_length

    def encode(self, texts: list[Any]) -> list[Any]:
        split = [as_text(text).split()[: self._max_length] for text in texts]
        return split if self._ids is None else [self._look_up(words) for words in split]

    def _look_up(self, words: list[str]) -> NDArray[np.int64]:
        find, unknown = self.vocab().get, self._unknown
        ids: list[Any] = [find(word, unknown) for word in words]
        if unknown is None and None in ids:
            word = words[ids.index(None)]
            raise KeyError(f"the word {word!r} is not in vocab=; name a stand-in with unknown=")
        return _as_array(ids)

    def decode(self, ids: list[int]) -> str:
        words = {number: word for word, number in self.vocab().items()}
        return " ".join(words[number] for number in ids)

    def vocab(self) -> Mapping[str, int]:
        return self._ids or {}


def _checked_vocab(vocab: Any) -> dict[str, int]:
    if isinstance(vocab, Mapping):
        return {word: int(number) for word, number in vocab.items()}
    # A set has another order in each process.
    if isinstance(vocab, str | bytes) or not isinstance(vocab, Sequence):
        raise TypeError(f"vocab must be a list of words or a dict of ids, got {describe(vocab)}")
    ids = {word: number for number, word in enumerate(vocab)}
    if len(ids) < len(vocab):
        twice = next(word for number, word in enumerate(vocab) if ids[word] != number)
        raise ValueError(f"vocab has the word {twice!r} twice")
    return ids
