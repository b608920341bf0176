"""Reads the samples of one batch and collates them, in a worker or in the trainer."""

import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import repeat
from time import perf_counter
from typing import Any

from torch.utils.data import Subset

from spdl_nodes.dataloader.trace import EMPTY, Trace, of_sample
from spdl_nodes.engine.errors import PipelineFailure, describe, escaped_stop, noted, release_frames
from spdl_nodes.engine.options import Catch
from spdl_nodes.engine.seeds import make_key
from spdl_nodes.vision._stock import FusedDataset, fuse

_ATTEMPTS = 10
_NO_CHOICE = (
    "this worker has read no other sample of the sampler yet; use larger batches, a Subset in "
    "place of the sampler, or on_error='skip'"
)


@dataclass
class Recipe:
    """What a worker needs to make batches."""

    dataset: Any
    collate_fn: Callable[[Any], Any]
    worker_init_fn: Callable[[int], None] | None
    iterable: bool
    batched: bool
    batch_size: int | None
    drop_last: bool
    native: bool
    on_error: str
    catch: Catch
    #: The trainer makes a new batch of the samples that a failure leaves over.
    regroups: bool
    #: The sampler may give any index of the dataset, so any may stand in for a failed one.
    samples_all: bool
    snapshot_every: int | None

    def fusion(self) -> FusedDataset:
        if not self.native:
            return FusedDataset("nothing fused: native=False")
        return fuse(self.dataset, self.collate_fn, self.batched)


class Reply:
    """What a request gave: a batch, an error, or neither."""

    #: A list of the batch, or an empty one.
    batch: Sequence[Any] = ()
    error: BaseException | None = None
    #: It had an error, which has been raised.
    failed = False
    samples: int = 0
    read_seconds = collate_seconds = pin_seconds = 0.0
    #: The indices that failed and were tolerated, each with its error.
    failures: Sequence[tuple[Any, Exception]] = ()
    leftover: Sequence[Any] = ()
    #: The worker's iterable has nothing more.
    ended = False
    #: How the worker's `Bookmark` moves: to a snapshot, or by one more batch to make again.
    snapshot: Any = None
    replays = False
    #: Of an iterable's batch.
    trace: Trace = EMPTY
    #: If set before the fetch, it gets the sample instead: a snapshot will make a trace needless.
    untraced: list[Any] | None = None
    opened_with: dict[str, bytes] | None = None

    @classmethod
    def of_error(cls, error: BaseException) -> "Reply":
        reply = cls()
        reply.error = error
        return reply

    def take_error(self) -> BaseException:
        """Its traceback will hold the iterator, which holds this: that must not be a cycle."""
        error, self.error, self.failed = self.error, None, True
        assert error is not None
        return error


class _Fetcher:
    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe

    def _collate(self, samples: Any, started: float, reply: Reply, index: Any) -> None:
        read = perf_counter()
        try:
            reply.batch = [self._recipe.collate_fn(samples)]
        except Exception as error:
            subject = "" if self._recipe.iterable else f", on {name_indices(index)}"
            raise noted(error, f"Raised in collate_fn{subject}.")  # noqa: B904
        reply.read_seconds, reply.collate_seconds = read - started, perf_counter() - read


class StreamFetcher(_Fetcher):
    def __init__(self, recipe: Recipe, iterator: Iterator[Any] | None) -> None:
        """Without an `iterator`, the stream has ended."""
        super().__init__(recipe)
        self.iterator: Any = iterator
        self.ended = iterator is None

    def fetch(self, index: Any, reply: Reply) -> None:
        recipe, started, samples = self._recipe, perf_counter(), []
        size = recipe.batch_size or 1
        if not self.ended:
            # Not `islice`, whose `iter` could rewind a dataset that is its own iterator.
            samples = list(map(next, repeat(self.iterator, size)))
        self.ended = reply.ended = len(samples) < size
        if samples and not (self.ended and recipe.drop_last):
            reply.samples = len(samples)
            if reply.untraced is None:
                reply.trace = of_sample(samples[0])  # Now, since collate_fn may change it.
            else:
                reply.untraced.append(samples[0])
            self._collate(samples if recipe.batched else samples[0], started, reply, index)


class MapFetcher(_Fetcher):
    def __init__(self, recipe: Recipe, epoch: int) -> None:
        super().__init__(recipe)
        self._epoch, self._fusion = epoch, recipe.fusion()
        self._last_good: list[Any] = []
        dataset = recipe.dataset
        self._read_one = self._fusion.sample or dataset.__getitem__
        self._read_many = _batch_reader(dataset) if recipe.batched else None

    def fetch(self, index: Any, reply: Reply) -> None:
        recipe, started = self._recipe, perf_counter()
        reply.samples = operator.length_hint(index, 1) if recipe.batched else 1
        if self._fusion.fetch is not None or recipe.on_error != "raise":
            self._fetch_otherwise(index, reply, started)
        else:
            self._collate(self._read(index), started, reply, index)

    def _read(self, index: Any) -> Any:
        read, each = self._read_one, index
        try:
            if not self._recipe.batched:
                return read(index)
            if self._read_many is not None:
                return self._read_many(index)
            return [read(each := one) for one in index]
        except Exception as error:
            subject = name_indices(index) if self._read_many else f"index {describe(each)}"
            raise noted(error, f"Raised reading {subject} of the dataset.")  # noqa: B904

    def _fetch_otherwise(self, index: Any, reply: Reply, started: float) -> None:
        recipe, fused = self._recipe, self._fusion.fetch
        if fused is not None or self._read_many is not None:
            try:
                whole = fused(index) if fused else self._read(index)
            except Exception as error:
                if recipe.on_error == "raise" or not isinstance(error, recipe.catch):
                    raise escaped_stop(error)  # noqa: B904
            else:
                self._last_good = list(index) if recipe.batched else [index]
                if fused is None:
                    return self._collate(whole, started, reply, index)
                reply.batch, reply.read_seconds = [whole], perf_counter() - started
                return None
        return self._fetch_singly(list(index) if recipe.batched else [index], reply, started)

    def _fetch_singly(self, indices: list[Any], reply: Reply, started: float) -> None:
        recipe = self._recipe
        failures: list[tuple[Any, Exception]] = []
        reply.failures = failures
        tried = [self._attempt(index, failures) for index in indices]
        good = [pair for pair in tried if pair is not None]
        self._last_good = [index for index, _ in good] or self._last_good
        if recipe.on_error == "replace":
            good = [
                pair or self._replace(index) for pair, index in zip(tried, indices, strict=True)
            ]
        kept = [index for index, _ in good]
        reply.samples = len(kept)
        if len(kept) < len(indices) and (recipe.regroups or not kept):
            reply.leftover, reply.samples = kept, 0
        elif self._read_many is not None:  # It may give something else than a list of samples.
            self._collate(self._read(kept), started, reply, kept)
        else:
            samples = [sample for _, sample in good]
            self._collate(samples if recipe.batched else samples[0], started, reply, kept)

    def _attempt(self, index: Any, failures: list[tuple[Any, Exception]]) -> tuple[Any, Any] | None:
        try:
            return index, self._read_many([index]) if self._read_many else self._read_one(index)
        except Exception as raised:
            error = escaped_stop(raised)
            if not isinstance(error, self._recipe.catch):
                raise noted(raised, f"Raised reading index {describe(index)} of the dataset.")  # noqa: B904
            release_frames(error)
            failures.append((index, error))
            return None

    def _replace(self, index: Any) -> tuple[Any, Any]:
        """Another sampler's indices may be one side of a split, so only its own will do."""
        recipe = self._recipe
        choices = range(len(recipe.dataset)) if recipe.samples_all else self._last_good
        errors: list[tuple[Any, Exception]] = []
        for attempt in range(_ATTEMPTS if choices else 0):
            key = make_key(self._epoch, describe(index), attempt)
            if pair := self._attempt(choices[key % len(choices)], errors):
                return pair
        raise PipelineFailure(
            f"found no sample to replace index {describe(index)} with",
            [error for _, error in errors] or [LookupError(_NO_CHOICE)],
        )


def _batch_reader(dataset: Any) -> Callable[[Any], Any] | None:
    """Return `__getitems__`, unless it only loops; our own loop knows which index failed."""
    inner = dataset
    while type(inner) is Subset:
        inner = inner.dataset
    return dataset.__getitems__ if getattr(inner, "__getitems__", None) else None


def name_indices(index: Any) -> str:
    if not isinstance(index, list):
        return f"index {describe(index)}"
    more = f" and {len(index) - 64} more" if len(index) > 64 else ""
    return f"indices {', '.join(map(describe, index[:64]))}{more}"
