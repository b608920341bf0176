"""The `spdl-nodes` command. Commands load when run, so `doctor` works where torch does not."""

import argparse
import sys
from collections.abc import Sequence

from spdl_nodes import __version__
from spdl_nodes.cli import graphs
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
    summary = "convert a folder of images, or WebDataset shards, to one .beton file"
    _add_pack_arguments(commands.add_parser("pack", help=summary, description=summary))
    graphs.add_commands(commands)
    return parser


def _add_pack_arguments(pack: argparse.ArgumentParser) -> None:
    add = pack.add_argument
    add("sources", nargs="+", metavar="SOURCE", help="a folder; or shards' paths, URLs or patterns")
    add("output", metavar="OUTPUT", help="the .beton to write")
    add(
        "--mode",
        choices=("auto", "raw", "jpg", "smart"),
        default="auto",
        help="how to store images (default: auto, where JPEGs stay JPEGs and the rest is raw)",
    )
    add("--max-resolution", type=int, metavar="PIXELS", help="shrink to this longer side")
    add("--quality", type=int, default=90, help="of the JPEGs that are encoded (default: 90)")
    add("--smart-threshold", type=int, metavar="BYTES", help="larger raw images become JPEGs")
    add("--shuffle", action="store_true", help="write in a random order, so pages mix the classes")
    add("--skip-bad", action="store_true", help="leave out the samples that cannot be stored")
    add("--workers", type=int, metavar="N", help="threads that encode (default: one for each CPU)")
    add("--overwrite", action="store_true", help="replace OUTPUT if it exists")


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status."""
    arguments = _parser().parse_args(argv)
    try:
        if arguments.command == "doctor":
            from spdl_nodes.cli.doctor import run_doctor

            return run_doctor()
        if arguments.command == "pack":
            from spdl_nodes.cli.pack import run_pack

            run_pack(arguments)
            return 0
        if arguments.command in ("show", "profile", "tune"):
            graphs.run_command(arguments)
            return 0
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
