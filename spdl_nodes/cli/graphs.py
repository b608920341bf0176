"""`spdl-nodes show`, `profile` and `tune`: the commands that take a graph."""

import argparse
import math
import os
import re
import sys
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Any

from spdl_nodes.cli.errors import CommandError

_STEP = "the trainer: the seconds that a step takes, or module:function to call on each batch"


def _above(least: float, kind: Callable[[str], float]) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not least < (value := kind(text)) < math.inf:
            raise argparse.ArgumentTypeError(f"must be above {least}, got {text}")
        return value

    return number


def add_commands(commands: Any) -> None:
    def command(name: str, summary: str) -> Callable[..., object]:
        add = commands.add_parser(name, help=summary, description=summary).add_argument
        add("target", metavar="GRAPH", help="a .yaml or .json file, module:name or file.py:name")
        return add  # type: ignore[no-any-return]

    seconds, count = {"type": _above(0, float), "metavar": "S"}, {"metavar": "N"}
    add = command("show", "print a graph without running it")
    add("--svg", type=Path, metavar="FILE", help="also draw it in this file")

    add = command("profile", "time each stage of a graph alone, with more and more workers")
    add("--step", help=_STEP)
    add("--seconds", **seconds, default=0.25, help="for one point of a curve (default: 0.25)")
    add("--no-processes", action="store_true", help="try only threads, which start at once")
    add("--html", type=Path, metavar="FILE", help="save the report")
    add("--plot", type=Path, metavar="FILE", help="save the curves as an image")

    add = command("tune", "find the settings, and with an agent the code, that make a graph fast")
    add("--step", help=_STEP)
    add("--seconds", **seconds, help="that each trial is timed for (default: 2)")
    add("--trials", **count, type=_above(2, int), help="to run at most (default: 60)")
    add("--timeout", **seconds, help="after which any trial is stopped (default: 600)")
    add("--check", **count, type=_above(0, int), help="items to compare (default: by time)")
    add("--compare", choices=("values", "shapes"), help="what must not change (default: values)")
    add("--log", type=Path, metavar="FOLDER", help="default: .spdl-nodes-tune/GRAPH")
    add("--fresh", action="store_true", help="begin anew, instead of resuming from the log")
    add("--launcher", metavar="COMMAND", help="run each trial through it, as with torchrun or srun")
    add("--agent", metavar="COMMAND", help="a coding agent, which gets its prompt on stdin")
    add("--rounds", **count, type=_above(0, int), help="changes to ask the agent for (default: 3)")
    add("--agent-timeout", **seconds, help="for one round (default: 1800)")
    add("--supervised", action="store_true", help="ask before each change is tried")


def run_command(arguments: argparse.Namespace) -> None:
    from spdl_nodes.tuning.records import TuningError

    try:
        if arguments.command == "tune":
            _tune(arguments)
        else:
            _inspect(arguments)
    except TuningError as error:
        raise CommandError(str(error)) from None


def _inspect(arguments: argparse.Namespace) -> None:
    from spdl_nodes.config import ConfigError
    from spdl_nodes.tuning.target import load_graph

    for path in map(vars(arguments).get, ("svg", "html", "plot")):
        if path is not None and (path.is_dir() or not os.access(path.parent, os.W_OK)):
            raise CommandError(f"cannot write {path}: give a file in a folder that exists")
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    try:
        graph = load_graph(arguments.target)
    except ConfigError as error:
        raise CommandError(f"{arguments.target}: {error}") from None
    print(graph, flush=True)
    if arguments.command == "profile":
        _profile(graph, arguments)
    elif arguments.svg:
        from spdl_nodes.nodes.picture import draw

        arguments.svg.write_text(draw(graph), encoding="utf-8")


def _profile(graph: Any, arguments: argparse.Namespace) -> None:
    from spdl_nodes.io._extras import require
    from spdl_nodes.tuning.profiling import Profiler
    from spdl_nodes.tuning.target import load_step

    if arguments.plot:
        require("matplotlib", "plot", "--plot").use("Agg")
    profiler = Profiler(graph, arguments.seconds, processes=not arguments.no_processes)
    found = profiler.run(load_step(arguments.step))
    print(f"\n{found}")
    if arguments.html:
        found.to_html(arguments.html)
    if arguments.plot:
        try:
            found.plot().savefig(arguments.plot, dpi=150)
        except ValueError as error:
            raise CommandError(f"cannot plot: {error}") from None


def _tune(arguments: argparse.Namespace) -> None:
    from spdl_nodes.tuning.commands import words_of
    from spdl_nodes.tuning.session import Options, tune

    given = {name: value for name, value in vars(arguments).items() if value is not None}
    for name in given.keys() & {"launcher", "agent"}:
        given[name] = words_of(f"--{name}", given[name])
    name = re.sub(r"[^\w-]+", "-", arguments.target).strip("-")[-80:]
    given["folder"] = arguments.log or Path(".spdl-nodes-tune", name)
    names = given.keys() & {field.name for field in fields(Options)}
    tune(Options(**{name: given[name] for name in names}))
