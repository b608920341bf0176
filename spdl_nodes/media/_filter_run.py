"""One run of a filter graph in PyAV: its wiring, and frames in and out."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from spdl_nodes.media._filter_syntax import Filter
from spdl_nodes.media._pyav import explained


@dataclass
class Pad:
    context: Any
    index: int
    #: "audio" or "video".
    kind: str


class Run:
    def __init__(self, av: Any, description: str, filters: list[Filter]) -> None:
        self._av, self._name = av, f"the filter graph {description!r}"
        self._graph = av.filter.Graph()
        self._graph.threads = 1  # The workers are the parallelism.
        self.inputs: dict[str, Pad] = {}
        self.outputs: dict[str, Pad] = {}
        self._sources: dict[str, tuple[Any, dict[str, str]]] = {}
        self._sinks: dict[str, Any] = {}
        self._wire(filters)

    def _wire(self, filters: list[Filter]) -> None:
        taking: list[tuple[str | None, Pad]] = []
        giving: list[tuple[str | None, Pad]] = []
        loose: list[Pad] = []
        for each in filters:
            context = self._add(each)
            ins, outs = (
                [Pad(context, pad.index, pad.type) for pad in pads]
                for pads in (context.inputs, context.outputs)
            )
            if len(each.inputs) > len(ins) or len(each.outputs) > len(outs):
                raise ValueError(
                    f"in {self._name}, {each.name} has too many labels for its {len(ins)} inputs "
                    f"and {len(outs)} outputs"
                )
            taking += zip(each.inputs, ins, strict=False)
            for pad in ins[len(each.inputs) :]:
                if loose and each.is_chained:
                    self._link(loose.pop(0), pad)
                else:
                    taking.append((None, pad))
            giving += [*((None, pad) for pad in loose), *zip(each.outputs, outs, strict=False)]
            loose = outs[len(each.outputs) :]
        giving += ((None, pad) for pad in loose)
        self.inputs, self.outputs = self._named(taking, "in"), self._named(giving, "out")
        for label in {label for label, _ in taking if label} & {label for label, _ in giving}:
            self._link(self.outputs.pop(label), self.inputs.pop(label))
        if not self.outputs:
            raise ValueError(f"{self._name} has no output")

    def _add(self, each: Filter) -> Any:
        if each.name not in self._av.filter.filters_available:
            raise ValueError(f"in {self._name}, {each.name!r} is not a filter of PyAV's FFmpeg")
        with explained(self._av, f"in {self._name}, {each.name} refuses {each.arguments!r}"):
            return self._graph.add(each.name, each.arguments or None)

    def _named(self, pads: list[tuple[str | None, Pad]], stem: str) -> dict[str, Pad]:
        """Pads without a label are "in", "in1", "in2" and so on."""
        named, bare = {}, 0
        for label, pad in pads:
            if label is None:
                label, bare = f"{stem}{bare or ''}", bare + 1
            if label in named:
                raise ValueError(f"{self._name} uses [{label}] twice; copy it with split or asplit")
            named[label] = pad
        return named

    def _link(self, giver: Pad, taker: Pad) -> None:
        if giver.kind != taker.kind:
            raise ValueError(
                f"in {self._name}, {giver.context.filter.name} gives {giver.kind}, but "
                f"{taker.context.filter.name} takes {taker.kind}"
            )
        giver.context.link_to(taker.context, giver.index, taker.index)

    def configure(self, firsts: Mapping[str, Any], rates: Mapping[str, Any]) -> None:
        """Take each input's format from its first frame, and its frame rate from `rates`."""
        for label, pad in self.inputs.items():
            format = _format_of(firsts[label])
            extra = {"frame_rate": str(rates[label])} if rates.get(label) else {}
            source = self._graph.add(
                "abuffer" if pad.kind == "audio" else "buffer", **format, **extra
            )
            source.link_to(pad.context, 0, pad.index)
            self._sources[label] = source, format
        for label, pad in self.outputs.items():
            if pad.kind == "audio":
                ends = [self._graph.add("aformat", "flt"), self._graph.add("abuffersink")]
            else:
                is_chosen = pad.context.filter.name == "format"
                last = self._graph.add("null") if is_chosen else self._graph.add("format", "rgb24")
                ends = [last, self._graph.add("buffersink")]
            pad.context.link_to(ends[0], pad.index, 0)
            ends[0].link_to(ends[1])
            self._sinks[label] = ends[1]
        given = {label: format for label, (_, format) in self._sources.items()}
        with explained(self._av, f"{self._name} cannot run on {given}"):
            self._graph.configure()

    def push(self, label: str, frame: Any) -> None:
        """None ends that input."""
        source, format = self._sources[label]
        if frame is not None and (now := _format_of(frame)) != format:
            raise ValueError(f"input {label!r} of {self._name} changes from {format} to {now}")
        with explained(self._av, f"{self._name} failed"):
            try:
                source.push(frame)
            except self._av.EOFError:  # A filter such as trim wants no more.
                return

    def pull(self) -> Iterator[tuple[str, Any]]:
        """Yield the frames that are ready, with their outputs' labels."""
        for label, sink in self._sinks.items():
            with explained(self._av, f"{self._name} failed"):
                try:
                    while True:
                        yield label, sink.pull()
                except (self._av.BlockingIOError, self._av.EOFError):
                    pass


def _format_of(frame: Any) -> dict[str, str]:
    if hasattr(frame, "sample_rate"):
        own = {"sample_rate": frame.sample_rate, "sample_fmt": frame.format.name}
        own["channel_layout"] = frame.layout.name
    else:
        own = {"video_size": f"{frame.width}x{frame.height}", "pix_fmt": frame.format.name}
        own |= {"pixel_aspect": 1, "colorspace": frame.colorspace, "range": frame.color_range}
    return {key: str(value) for key, value in {**own, "time_base": frame.time_base}.items()}
