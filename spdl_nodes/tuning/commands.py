"""Runs trials and agents: as lists of words, never by a shell, and leaving no process."""

import os
import shlex
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from shutil import which

from spdl_nodes.tuning.records import TuningError

_GUARD = Path(__file__).with_name("guard.py")
_TAIL_BYTES = 4000


def words_of(option: str, text: str) -> list[str]:
    """Split a command by the shell's rules for quotes, and check that its program exists."""
    try:
        words = shlex.split(text)
    except ValueError as error:
        raise TuningError(f"{option} {text!r}: {error}") from None
    program = which(words[0]) if words else None
    if program is None:
        raise TuningError(f"{option} {text!r}: no such program. It is not run by a shell.")
    return [os.path.abspath(program), *words[1:]]


def run(
    command: Sequence[str],
    output: Path,
    timeout: float,
    environment: Mapping[str, str],
    folder: Path | None = None,
    stdin: Path | None = None,
) -> str | None:
    """Return None if the command succeeded, or else what became of it."""
    theirs, ours = os.pipe()
    guard = None
    try:
        with output.open("wb") as sink, open(stdin or os.devnull, "rb") as source:
            guard = subprocess.Popen(
                [sys.executable, "-I", "-S", _GUARD, str(theirs), *command],
                stdin=source,
                stdout=sink,
                stderr=sink,
                cwd=folder,
                env=environment,
                pass_fds=[theirs],
                start_new_session=True,
            )
        status = guard.wait(timeout)
    except subprocess.TimeoutExpired:
        return f"was stopped after {timeout:.0f} s"
    finally:
        os.close(theirs)
        os.close(ours)
        if guard is not None:
            guard.wait()
    if status - 128 in list(signal.Signals):
        return f"was killed by {signal.Signals(status - 128).name}"
    last = tail(output).rpartition("\n")[2][:300]
    return f"exited with status {status}{last and ': '}{last}" if status else None


def tail(output: Path) -> str:
    with output.open("rb") as file:
        file.seek(max(output.stat().st_size - _TAIL_BYTES, 0))
        return file.read().decode(errors="replace").strip()
