"""What the workers of `tokenize` do. Worker processes import it, so it does not import torch."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from time import perf_counter
from typing import Any

from spdl_nodes.engine import cpu_clock
from spdl_nodes.engine.work import Outcome, Work, with_field
from spdl_nodes.text import _pool
from spdl_nodes.text._tokenizer import Tokenizer


@dataclass(eq=False)
class TokenizeItems:
    tokenizer: Tokenizer
    key: Any
    into: str

    def __call__(self, item: Any) -> Any:
        return self.many([item])[0]

    def many(self, items: list[Any]) -> list[Any]:
        encoded = self.tokenizer.encode_batch([self._text(item) for item in items])
        return [self._with_tokens(*pair) for pair in zip(items, encoded, strict=True)]

    @property
    def _field(self) -> Any:
        return "text" if self.key is None else self.key

    def _text(self, item: Any) -> Any:
        if not isinstance(item, Mapping):
            if self.key is not None and isinstance(item, str | bytes):
                raise TypeError(f"key={self.key!r} names a field, but the item is the text itself")
            return item if self.key is None else item[self.key]
        if self._field not in item:
            raise KeyError(
                f"there is no field {self._field!r} among {list(item)}; name one with key="
            )
        if self.into in item and self.into != self._field:
            raise ValueError(f"the item has a field {self.into!r} already; name another with into=")
        return item[self._field]

    def _with_tokens(self, item: Any, tokens: Any) -> Any:
        if not isinstance(item, Mapping):
            return tokens if self.key is None else with_field(item, self.key, tokens)
        result = dict(item)
        del result[self._field]
        result[self.into] = tokens
        return result


class BatchedWork(Work):
    """Gives the tokenizer a whole chunk in one call."""

    function: TokenizeItems

    def __call__(self, keys: Any, seconds: float, progress: Any = None) -> Outcome:
        if self.reseeds:  # One of our own processes, each of which has a core's worth of work.
            _pool.turn_off()
        cpu, started = cpu_clock.now(), perf_counter()
        if len(keys) > 1 and self.hooks is None:
            with suppress(Exception):  # One by one, the error is met again and names its item.
                items = [self.prepare(key)[0] for key in keys]
                read, cpu = perf_counter() - started, cpu_clock.now() - cpu
                each = [read / len(keys)] * len(keys)
                reads = () if self.read is None else self.reads(each, cpu / read)
                outputs = self.function.many(items)
                return Outcome(outputs, perf_counter() - started, reads=reads)
        return super().__call__(keys, seconds, progress)
