"""What a benchmark job is: its data, the batches it expects, and the loaders that compete."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from importlib.machinery import PathFinder
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from typing import Any

#: Each call iterates over the next epoch's batches.
Epochs = Callable[[], Iterable[Any]]
#: Takes the job's data folder and a worker count.
Build = Callable[[Path, int], Epochs]


def missing_package(module: str) -> str | None:
    """Return the name of the package of `module` if it is not installed. Imports nothing."""
    top, *parts = module.split(".")
    name, spec = top, find_spec(top)
    # Packages such as `nvidia` are shared by many distributions, so the top is not enough.
    if spec is not None and parts and spec.origin is None:
        name = f"{top}.{parts[0]}"
        spec = PathFinder.find_spec(name, spec.submodule_search_locations)
    return name if spec is None else None


@dataclass(frozen=True)
class Loader:
    name: str
    build: Build
    imports: Sequence[str]
    convert: Callable[[Path, Path], None] | None

    def missing_packages(self) -> list[str]:
        return sorted({name for module in self.imports if (name := missing_package(module))})


@dataclass
class Job:
    """A piece of work that every loader must do in full.

    Import libraries inside functions, never at the top of a job's module: each loader's memory
    must hold its own libraries only.
    """

    title: str
    #: Items in an epoch.
    items: int
    #: What `describe` must give for every batch.
    expected: str
    describe: Callable[[Any], str]
    #: Items in a batch. It runs while the clock does, so keep it cheap.
    count: Callable[[Any], int] = len
    #: Fills an empty folder, which is kept for later runs.
    make_data: Callable[[Path], None] | None = None
    #: The worker counts to try, where 1, 2, 4, ... up to the core count does not suit.
    workers: Sequence[int] | None = None
    #: The most items a second that the job allows, where that is known.
    ideal: float | None = None
    #: The trainer's work on each batch. With it, `next()` and the step are timed too.
    step: Callable[[], object] | None = None
    loaders: dict[str, Loader] = field(default_factory=dict)

    def loader(
        self,
        name: str,
        *,
        imports: Sequence[str] = (),
        convert: Callable[[Path, Path], None] | None = None,
    ) -> Callable[[Build], Build]:
        """Register a loader. It counts as ours if `name` starts with "spdl_nodes".

        `imports` load before the clock starts; if one is not installed, the loader is skipped.
        `convert(data, folder)` writes the loader's own format once, and the loader gets `folder`.
        """

        def register(build: Build) -> Build:
            self.loaders[name] = Loader(name, build, imports, convert)
            return build

        return register


def epochs_of(batches: int, endless: Iterable[Any]) -> Epochs:
    """Cut one endless pass into epochs, so that a peer never drains or restarts between them."""
    iterator = iter(endless)
    return lambda: islice(iterator, batches)


def load_job(name: str) -> Job:
    """Return the job of a module in `benchmarks.jobs`, or of any module named with dots."""
    return import_module(name if "." in name else f"benchmarks.jobs.{name}").job
