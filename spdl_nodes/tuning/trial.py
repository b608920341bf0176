"""One trial, in its own process: build the graph, hash its output, and time it."""

import inspect
import json
import os
import random
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch

from spdl_nodes.engine.limits import own_cpus
from spdl_nodes.nodes.operation import Operation
from spdl_nodes.tuning.copies import detached, takes_workers, with_options
from spdl_nodes.tuning.digest import Digest
from spdl_nodes.tuning.pace import Step, epochs, pace
from spdl_nodes.tuning.profiling import Profiler
from spdl_nodes.tuning.records import Request, Result, TuningError, file_hash, is_config
from spdl_nodes.tuning.settings import apply, knobs_of
from spdl_nodes.tuning.target import load_graph, load_step, module_of

#: A rank and a world size, from torchrun, srun, Open MPI and MPICH.
_PLACEMENTS = (
    ("RANK", "WORLD_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
)
_LEAST_CHECKED, _OF_NEXT_EPOCH = 8, 2


def main(path: str) -> None:
    """Answer the request in the file `path`, with a file beside it for each rank."""
    folder, request = Path(path).parent, Request(**json.loads(Path(path).read_text()))
    rank, ranks = _placement() if request.launched else (0, 1)
    request = replace(request, check=request.check[rank : rank + 1] or request.check)
    sys.path[0] = os.getcwd()
    # Bytecode would litter the user's tree, and can outlive an edit made in the same second.
    sys.dont_write_bytecode, os.environ["PYTHONDONTWRITEBYTECODE"] = True, "1"
    if request.scratch:
        _import_from(Path(request.root), Path(request.scratch))

    def wait_for_others() -> None:
        (folder / f"ready-{rank}").touch()
        while len(list(folder.glob("ready-*"))) < ranks:
            time.sleep(0.02)

    try:
        result = run(request, wait_for_others, folder / "report.html" if rank == 0 else None)
    except Exception as error:
        if not isinstance(error, TuningError):
            traceback.print_exc()
        result = Result(error=f"raised {type(error).__name__}: {error}".splitlines()[0][:300])
    (folder / f"result-{rank}.json").write_text(json.dumps({"ranks": ranks, **asdict(result)}))
    if result.error:
        sys.exit(1)  # So that a launcher stops the ranks that are waiting for this one.


def run(request: Request, ready: Callable[[], None], report: Path | None) -> Result:
    _seed(0)  # A dataset that draws when it is built must be the same in every trial.
    step, given = load_step(request.step), load_graph(request.target)
    _seed(int.from_bytes(os.urandom(4)))  # Output that draws must show that it does.
    _require_editable(request)
    graph = detached(apply(given, request.settings)._as_operation())
    with graph:
        digest, checked = _check(graph, request, step)
        ready()
        if not graph._kinds["epoch_length"]:  # There, a late epoch can take long to reach.
            graph.set_epoch(2 + request.number)  # Not the files that the last trial left in memory.
        rate = pace(epochs(graph), request.seconds, step)
    survey = _survey(given, request, step, report) if request.survey else {}
    return Result(rate, digest, [checked], survey=survey)


def _placement() -> tuple[int, int]:
    for names in _PLACEMENTS:
        if all(name in os.environ for name in names):
            return int(os.environ[names[0]]), int(os.environ[names[1]])
    return 0, 1


def _import_from(root: Path, scratch: Path) -> None:
    """Make imports find the scratch copy of whatever they would find in the user's tree."""
    for at, entry in enumerate(sys.path):
        place = Path(entry).resolve()
        if place.is_relative_to(root) and (copy := scratch / place.relative_to(root)).is_dir():
            sys.path[at] = str(copy)
    sys.path.append(str(scratch))


def _require_editable(request: Request) -> None:
    if request.scratch and not _target_file(request).is_relative_to(request.scratch):
        raise TuningError(
            f"the graph comes from {_target_file(request)}, which the agent could not edit. It "
            "must be in the git repository that the command is run in, and not ignored"
        )


def _target_file(request: Request) -> Path:
    target = request.target
    return Path(target if is_config(target) else module_of(target).__file__).resolve()


def _seed(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def _check(graph: Operation[Any], request: Request, step: Step | None) -> tuple[str, int]:
    """Return the output's digest, and the `check` with which other trials get the same."""
    digest, count = Digest(request.compare == "values"), 0
    loose = [each for each in graph._walk() if takes_workers(each) and not _is_ordered(each)]
    digest.note(graph._length(), len(loose))
    with suppress(OSError, TypeError):  # A quicker step is no gain.
        digest.note(inspect.getsource(step))  # type: ignore[arg-type]
    node = graph._rebuilt(_in_order) if loose else graph
    limit, deadline = next(iter(request.check), None), None
    for item in islice(node, limit):
        digest.add(item)
        count, deadline = count + 1, deadline or time.perf_counter() + request.check_seconds
        if limit is None and count >= _LEAST_CHECKED and time.perf_counter() > deadline:
            break
    else:
        count = limit or count + 1  # One more, to see that the others end here too.
    node.set_epoch(1)
    digest.add(list(islice(node, _OF_NEXT_EPOCH)))
    if loose:
        node.close()
    return str(digest), count


def _is_ordered(node: Operation[Any]) -> bool:
    return bool(vars(node)["_settings"].ordered)


def _in_order(node: Operation[Any]) -> Operation[Any]:
    return with_options(node, ordered=True) if takes_workers(node) else node


def _survey(
    graph: Operation[Any], request: Request, step: Step | None, report: Path | None
) -> dict[str, Any]:
    profile = Profiler(graph, seconds=min(request.seconds / 4, 0.5)).run(step)
    if report is not None:
        profile.to_html(report)
    home = Path(request.scratch or os.getcwd()).resolve()
    files = [
        getattr(module, "__dict__", {}).get("__file__") for module in sys.modules.copy().values()
    ]
    own = [
        Path(file)
        for file in files
        if isinstance(file, str) and file.endswith(".py") and "-packages" not in file
        if Path(file).is_relative_to(home) and Path(file).name != Path(sys.argv[0]).name
    ]
    return {
        "knobs": knobs_of(graph),
        "stages": [asdict(stage) for stage in profile.stages],
        "ceiling": profile.ceiling,
        "cpus": own_cpus(),
        "text": f"{graph!r}\n\n{profile}\n\n{profile.stats}",
        "sources": {str(path): file_hash(path) for path in (*own, _target_file(request))},
    }
