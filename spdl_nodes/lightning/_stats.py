"""`StatsLogger`."""

from collections.abc import Iterator, Mapping
from typing import Any

from spdl_nodes.engine.errors import whole_number
from spdl_nodes.engine.stats import Stats
from spdl_nodes.lightning._package import pl


class StatsLogger(pl.Callback):
    """Sends the training graph's `stats()` to the trainer's loggers.

    Each entry covers the batches since the last one. `every_n_batches` is by default the trainer's
    `log_every_n_steps`. What is left is logged when training ends.
    """

    def __init__(self, every_n_batches: int | None = None, prefix: str = "data/") -> None:
        given = every_n_batches
        self._every = None if given is None else whole_number("every_n_batches", given, least=1)
        self._prefix = prefix
        self._batches = 0
        self._earlier: dict[str, Stats] = {}

    def on_train_start(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        self._batches, self._earlier = 0, {}
        if not any(_graphs(trainer.train_dataloader, "")):
            raise TypeError(
                "StatsLogger needs a graph, a NodeDataModule or an sn.DataLoader to train from, "
                f"but the trainer has a {type(trainer.train_dataloader).__name__}"
            )

    def on_train_batch_end(self, trainer: pl.Trainer, *_: Any, **__: Any) -> None:
        self._batches += 1
        every = self._every or trainer.log_every_n_steps  # type: ignore[attr-defined]
        if every and self._batches >= every:
            self._log(trainer)

    def on_train_end(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        if self._batches:
            self._log(trainer)

    def _log(self, trainer: pl.Trainer) -> None:
        self._batches, metrics = 0, dict[str, float]()
        for prefix, graph in _graphs(trainer.train_dataloader, self._prefix):
            stats = graph.stats()
            recent, self._earlier[prefix] = stats.since(self._earlier.get(prefix, Stats(()))), stats
            metrics |= {prefix + key: value for key, value in recent.to_dict().items()}
        for logger in trainer.loggers:
            logger.log_metrics(metrics, step=trainer.global_step)


def _graphs(loader: Any, prefix: str) -> Iterator[tuple[str, Any]]:
    if isinstance(loader, Mapping | list | tuple):
        for key, each in loader.items() if isinstance(loader, Mapping) else enumerate(loader):
            yield from _graphs(each, f"{prefix}{key}/")
    elif hasattr(graph := getattr(loader, "node", loader), "stats"):
        yield prefix, graph
