"""The `spdl-nodes` command. Commands load when run, so `doctor` works where torch does not."""

import argparse
import sys
from collections.abc import Sequence

from spdl_nodes import __version__
from spdl_nodes.cli.errors import CommandError

__all__ = ["main"]


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="spdl-nodes", description="Fast, exactly resumable data loading for PyTorch."
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    summary = "train briefly on a folder of images, resume mid-epoch, and compare speeds"
    demo = commands.add_parser("demo", help=summary, description=summary)
    demo.add_argument(
        "folder",
        nargs="?",
        metavar="FOLDER",
        help="images, in one sub-folder a class or all together (default: generated ones)",
    )
    summary = "show which fast paths are active, and how to get the others"
    commands.add_parser("doctor", help=summary, description=summary)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status."""
    arguments = _parser().parse_args(argv)
    try:
        if arguments.command == "doctor":
            from spdl_nodes.cli.doctor import run_doctor

            return run_doctor()
        from spdl_nodes.cli.demo import run_demo

        run_demo(arguments.folder)
    except CommandError as error:
        print(f"spdl-nodes: {error}", file=sys.stderr)
        return 1
    except ImportError as error:
        print(f"spdl-nodes: {error}\nRun `spdl-nodes doctor` for the fix.", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
