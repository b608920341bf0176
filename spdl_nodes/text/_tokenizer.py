"""`Tokenizer`: text to token ids."""

import os
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from hashlib import blake2b
from typing import Any

from spdl_nodes.engine.errors import describe, whole_number
from spdl_nodes.text._encoders import Bytes, Encoder, InPython, Native, Whitespace, native_copy
from spdl_nodes.text._loading import load


class Tokenizer:
    """Turns a text into an int64 NumPy array of ids. It is safe on many threads, and pickles.

    `source` is one of:

    - a `tokenizers` file, a folder with a `tokenizer.json`, or a hub name, at `revision`;
    - a tokenizer of `tokenizers` or transformers, which is copied;
    - "bytes": UTF-8, with 256 for eos and 257 for padding;
    - "whitespace": the words' ids in `vocab`, with `unknown` for others; or without it, the words.

    Truncation, padding and BPE dropout saved in the source are ignored: only `max_length` cuts.
    `add_special_tokens` adds those of the tokenizer's template, such as [CLS]. With
    `split_special_tokens`, a text that spells out a special token is encoded like any other.

    >>> Tokenizer("whitespace", vocab=["?", "to", "be"], unknown="?")("to be or")
    array([1, 2, 0])
    """

    def __init__(
        self,
        source: Any,
        *,
        add_special_tokens: bool = True,
        split_special_tokens: bool | None = None,
        max_length: int | None = None,
        revision: str | None = None,
        vocab: Sequence[str] | Mapping[str, int] | None = None,
        unknown: str | None = None,
    ) -> None:
        if max_length is not None:
            max_length = whole_number("max_length", max_length, least=1)
        if split_special_tokens is None:
            names = ("split_special_tokens", "encode_special_tokens")
            split_special_tokens = any(getattr(source, name, False) for name in names)
        self._options = options = bool(add_special_tokens), bool(split_special_tokens), max_length
        is_path = isinstance(source, str | os.PathLike)
        self._name = repr(os.fspath(source)) if is_path else type(source).__name__
        self._special_ids: dict[str, int] = {}
        self._encoder: Encoder
        if source == "whitespace":
            self._encoder = Whitespace(vocab, unknown, max_length)
        elif vocab is not None or unknown is not None:
            raise TypeError("vocab= and unknown= are only for the 'whitespace' tokenizer")
        elif source == "bytes":
            self._encoder, self._special_ids = Bytes(max_length), Bytes.SPECIAL_IDS
        elif is_path:
            native, self._special_ids = load(source, revision)
            self._encoder = Native(native, *options)
        else:
            self._encoder = _from_object(source, options)
            ids = {role: getattr(source, f"{role}_token_id", None) for role in ("eos", "pad")}
            self._special_ids = {role: each for role, each in ids.items() if each is not None}

    def __repr__(self) -> str:
        return f"Tokenizer({self._name})"

    def __call__(self, text: str | bytes) -> Any:
        return self._encoder.encode([text])[0]

    def encode_batch(self, texts: Iterable[str | bytes]) -> list[Any]:
        """Return the ids of each text."""
        if isinstance(texts, str | bytes):
            raise TypeError("encode_batch takes a list of texts; for one, call the tokenizer")
        return self._encoder.encode(list(texts))

    def decode(self, ids: Any) -> str:
        """Return the text of a list, array or tensor of ids, with its special tokens."""
        return self._encoder.decode(ids.tolist() if hasattr(ids, "tolist") else list(ids))

    def token_id(self, token: str) -> int:
        """Return the id of one entry of the vocabulary, such as "</s>"."""
        if (number := self._encoder.vocab().get(token)) is None:
            raise KeyError(f"{self!r} has no token {token!r}")
        return number

    @cached_property
    def vocab_size(self) -> int:
        """The highest id plus one, with added tokens."""
        return max(self._encoder.vocab().values(), default=-1) + 1

    @property
    def eos_id(self) -> int:
        """The id that ends a document. It raises `LookupError` if the source names none."""
        return self._special_id("eos")

    @property
    def pad_id(self) -> int:
        """The id of padding. It raises `LookupError` if the source names none."""
        return self._special_id("pad")

    def _special_id(self, role: str) -> int:
        # None would make `pack(eos=...)` join documents with nothing between them.
        if role not in self._special_ids:
            raise LookupError(f"{self!r} names no {role} token; choose one with .token_id(token)")
        return self._special_ids[role]

    @cached_property
    def _digest(self) -> str:
        """Tells tokenizers apart in a fingerprint, wherever they were loaded from."""
        text = ascii((sorted(self._encoder.vocab().items()), self._options))
        return blake2b(text.encode(), digest_size=8).hexdigest()


def _from_object(source: Any, options: tuple[bool, bool, int | None]) -> Encoder:
    native = getattr(source, "backend_tokenizer", source)
    if hasattr(native, "to_str"):
        return Native(native_copy(native), *options)
    if callable(source) and hasattr(source, "get_vocab") and not isinstance(source, type):
        return InPython(source, *options)
    raise TypeError(
        "a tokenizer is made from a file, a folder, a hub name, a tokenizer of `tokenizers` or "
        f"transformers, 'bytes' or 'whitespace', got {describe(source)}; for a function, use .map()"
    )
