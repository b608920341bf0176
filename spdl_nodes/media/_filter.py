"""FFmpeg's filter graphs, on our audio and video."""

import heapq
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, repeat
from typing import Any

from spdl_nodes.engine.errors import describe, whole_number
from spdl_nodes.media import _filter_syntax
from spdl_nodes.media._filter_frames import Feed, gathered, size_of
from spdl_nodes.media._filter_run import Run
from spdl_nodes.media._pyav import pyav

#: `stream` hands over what it has at this size, even in the middle of a chunk.
_CHUNK_BYTES = 16 << 20


class FilterGraph:
    """A graph in the syntax of `ffmpeg -filter_complex`. Needs the `av` extra.

        faster = FilterGraph("atempo=1.25,loudnorm")(audio)
        pair = FilterGraph("[left][right]hstack")(left=clip, right=other)

    An input is an `Audio`, a `Video`, pixels as `(C, H, W)` or `(T, C, H, W)`, or a file. Filters
    see each input start at time 0. One output is returned as it is, and several as a dict by
    label. Each call starts afresh, so one graph serves many threads, and it pickles.

    Args:
        description: Filters with their options. Put text that is not your own through `quote`.
        max_bytes: A call that makes more raises, because filters such as `apad` never end.
    """

    def __init__(self, description: str, *, max_bytes: int = 2 << 30) -> None:
        if not isinstance(description, str):
            raise TypeError(f"FilterGraph takes a string like 'hflip', got {describe(description)}")
        self.description, self._max_bytes = description, whole_number("max_bytes", max_bytes, 1)
        self._filters = _filter_syntax.parse(description)
        run = self._start()
        #: The labels. Those that the description leaves out are "in", "in1", ... and "out", ...
        self.inputs, self.outputs = tuple(run.inputs), tuple(run.outputs)

    def __repr__(self) -> str:
        return f"FilterGraph({self.description!r})"

    @staticmethod
    def quote(text: str) -> str:
        """Return `text` in a form that stays one option's value, whatever it holds."""
        return _filter_syntax.quote(text)

    def __call__(self, /, *inputs: Any, **labelled: Any) -> Any:
        """Run to the end on inputs that are given in the order of `.inputs`, or by label."""
        given = dict(zip(self.inputs, inputs, strict=False))
        if len(inputs) > len(given) or given.keys() & labelled.keys():
            raise TypeError(f"{self!r} takes the inputs {list(self.inputs)}, each once")
        session, size = _Session(self._start()), 0
        for frame in chain(session.feed(self._checked(given | labelled)), session.finish()):
            if (size := size + size_of(frame)) > self._max_bytes:
                raise ValueError(
                    f"{self!r} has made more than max_bytes={self._max_bytes}; give an endless "
                    "filter a duration, use .stream(), or raise max_bytes"
                )
        outputs = session.take()
        if missing := [label for label in self.outputs if label not in outputs]:
            raise ValueError(f"{self!r} gave nothing at [{missing[0]}]; each input starts at 0 s")
        return self._result(outputs)

    def stream(self, chunks: Iterable[Any]) -> Iterator[Any]:
        """Yield outputs as they become ready, from one run over consecutive chunks.

        For several inputs, each chunk is a dict by label, and the first must have them all. With
        several outputs, each dict holds those that have something new.
        """
        session = _Session(self._start())
        feeds = (session.feed(self._labelled(chunk, session)) for chunk in chunks)
        for frames in chain(feeds, [session.finish()]):
            size = 0
            for frame in frames:
                if (size := size + size_of(frame)) >= _CHUNK_BYTES:
                    size = 0
                    yield self._result(session.take())
            if outputs := session.take():
                yield self._result(outputs)

    def _start(self) -> Run:
        return Run(pyav("FilterGraph"), self.description, self._filters)

    def _labelled(self, chunk: Any, session: "_Session") -> Mapping[str, Any]:
        if not isinstance(chunk, Mapping):
            chunk = dict(zip(self.inputs, [chunk], strict=False))
        return (
            chunk
            if session.has_started and chunk.keys() <= {*self.inputs}
            else self._checked(chunk)
        )

    def _checked(self, given: Mapping[str, Any]) -> Mapping[str, Any]:
        if given.keys() != set(self.inputs):
            raise TypeError(f"{self!r} takes the inputs {list(self.inputs)}, got {list(given)}")
        return given

    def _result(self, outputs: dict[str, Any]) -> Any:
        return outputs if len(self.outputs) > 1 else outputs[self.outputs[0]]


class _Session:
    """Drives a run, and holds its output until that is taken."""

    def __init__(self, run: Run) -> None:
        self._run, self.has_started = run, False
        self._feeds = {label: Feed(label, pad.kind) for label, pad in run.inputs.items()}
        self._ready: dict[str, list[Any]] = {label: [] for label in run.outputs}

    def feed(self, chunk: Mapping[str, Any]) -> Iterator[Any]:
        """Yield each frame that comes out."""
        frames = {label: self._feeds[label].frames(value) for label, value in chunk.items()}
        if not self.has_started:
            firsts = {label: next(each, None) for label, each in frames.items()}
            if empty := [label for label, first in firsts.items() if first is None]:
                raise ValueError(f"the input [{empty[0]}] of a filter graph is empty")
            self._run.configure(firsts, {label: each.fps for label, each in self._feeds.items()})
            frames = {label: chain([firsts[label]], each) for label, each in frames.items()}
            self.has_started = True
        # In the order of time, so that a filter with two inputs need not buffer all of one.
        labelled = (zip(repeat(label), each) for label, each in frames.items())
        for label, frame in heapq.merge(*labelled, key=lambda pair: pair[1].time):
            self._run.push(label, frame)
            yield from self._pull()

    def finish(self) -> Iterator[Any]:
        if not self.has_started:
            if self._feeds:
                return
            self._run.configure({}, {})
        for label in self._feeds:
            self._run.push(label, None)
        yield from self._pull()

    def _pull(self) -> Iterator[Any]:
        for label, frame in self._run.pull():
            self._ready[label].append(frame)
            yield frame

    def take(self) -> dict[str, Any]:
        ready, self._ready = self._ready, {label: [] for label in self._ready}
        feeds = list(self._feeds.values())
        return {label: gathered(frames, feeds) for label, frames in ready.items() if frames}
