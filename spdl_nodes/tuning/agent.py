"""Hands a profile and the tuning guide to a coding agent, and takes back its edits as a patch."""

from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

from spdl_nodes.tuning import commands
from spdl_nodes.tuning.records import TuningError
from spdl_nodes.tuning.scratch import Scratch

_PROMPT = """# Make this data loading graph faster

The graph is `{target}`, in the git worktree that you were started in. That is a scratch copy:
edit files in it, and nowhere else. Make one focused change, then exit. You need not commit it or
time it. It is kept only if it measures faster and the graph's output is the same, byte for byte.
Workers, backends and prefetch depths are tuned for you afterwards, so change the work itself. Do
not change the training step. If you see nothing worth doing, change nothing.

## The graph and its profile

```
{profile}
```

## Earlier attempts

{history}

{guide}"""
_SHOWN = 4000


def prompt_for(target: str, profile: str, attempts: Sequence[tuple[str, str]]) -> str:
    """`attempts` are each earlier patch, with what came of it."""
    history = [f"{verdict}\n```diff\n{patch[:_SHOWN]}\n```" for patch, verdict in attempts]
    guide = files("spdl_nodes.tuning").joinpath("guide.md").read_text(encoding="utf-8")
    return _PROMPT.format(
        target=target, profile=profile, history="\n\n".join(history) or "None.", guide=guide
    )


def ask(
    command: Sequence[str], prompt: str, scratch: Scratch, folder: Path, timeout: float
) -> dict[str, Any]:
    """Run the agent in the scratch tree. `folder` gets its prompt and its output."""
    folder.mkdir(parents=True, exist_ok=True)
    path, start = folder / "prompt.md", scratch.place_of(Path.cwd())
    path.write_text(prompt, encoding="utf-8", errors="replace")
    start.mkdir(parents=True, exist_ok=True)
    fillings = {"{prompt}": path.read_text(encoding="utf-8"), "{prompt_file}": str(path)}
    words = [fillings.get(word) or word.replace("{prompt_file}", str(path)) for word in command]
    environment = {**scratch.environment(), "PWD": str(start), "SPDL_NODES_PROMPT": str(path)}
    error = commands.run(words, folder / "output.txt", timeout, environment, start, path)
    try:
        return {"patch": "" if error else scratch.patch(), "error": error}
    except TuningError as failure:
        return {"patch": "", "error": f"left a tree that gives no patch ({failure})"}
