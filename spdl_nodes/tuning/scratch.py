"""A git working tree for an agent to edit: a copy of the user's, in a repository of its own.

`git worktree add` would share the user's branches, stash and hooks with the agent, and leave out
what is not committed.
"""

import os
import shutil
import subprocess
from pathlib import Path

from spdl_nodes.tuning.records import TuningError

#: Of the files that git neither tracks nor ignores, only code is copied. The rest may be data.
_CODE = (".py", ".yaml", ".yml", ".json", ".toml")
_LARGEST_CODE = 1 << 20
_OWN_SETTINGS = {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}


class Scratch:
    def __init__(self, folder: Path) -> None:
        found = _git("rev-parse", "--show-toplevel", check=False).strip()
        if not found:
            raise TuningError("--agent needs a git repository: run the command inside yours")
        self.root, self._folder = Path(found).resolve(), folder
        self.tree, self._repository = folder / "tree", folder / "git"
        self.remove()
        self.tree.mkdir(parents=True)
        self._copy(self.root)
        _git("init", "-q", f"--separate-git-dir={self._repository}", str(self.tree), own=True)
        (self._repository / "info").mkdir(exist_ok=True)
        (self._repository / "info" / "exclude").write_text("__pycache__/\n")
        self._git("config", "user.name", "spdl-nodes tune")
        self._git("config", "user.email", "tune@localhost")
        self._git("add", "--all", "--force")
        self._git("commit", "-q", "--allow-empty", "-m", "The code as the user has it")
        self._base = self._git("rev-parse", "HEAD").strip()

    def place_of(self, path: str | Path) -> Path:
        """Return where a path of the user's tree is in this one."""
        full = Path(path).resolve()
        return self.tree / full.relative_to(self.root) if full.is_relative_to(self.root) else full

    def environment(self) -> dict[str, str]:
        """For the agent: its git must not find the user's repository, whatever it deletes."""
        return {**_without_git(), "GIT_CEILING_DIRECTORIES": str(self._folder)}

    def hold(self, patch: str) -> None:
        """Make the tree the user's code with `patch`, and nothing else."""
        self.tree.mkdir(exist_ok=True)
        self._git("reset", "-q", "--hard", self._base)
        self._git("clean", "-q", "-ffdx")
        if patch:
            self._git("apply", "--index", "--whitespace=nowarn", text=patch)

    def patch(self) -> str:
        """Return all that differs from the user's code, committed or not."""
        self._git("add", "--all")
        return self._git("diff", "--cached", "--binary", "--no-ext-diff", self._base)

    def remove(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)

    def _copy(self, repository: Path) -> None:
        listing = ("-C", str(repository), "ls-files", "-z")
        tracked = _git(*listing).split("\0")
        others = _git(*listing, "--others", "--exclude-standard").split("\0")
        for name in filter(None, tracked):
            self._copy_file(repository / name)
        for path in (repository / name for name in others if name.endswith(_CODE)):
            is_ours = path.is_relative_to(self._folder.parent)
            if not is_ours and path.lstat().st_size <= _LARGEST_CODE:
                self._copy_file(path)

    def _copy_file(self, path: Path) -> None:
        copy = self.tree / path.relative_to(self.root)
        copy.parent.mkdir(parents=True, exist_ok=True)
        if path.is_symlink():  # An edit through it must not reach the user's tree.
            copy.unlink(missing_ok=True)
            copy.symlink_to(self.place_of(path))
        elif path.is_file():
            shutil.copy(path, copy)
        elif (path / ".git").exists():  # A submodule.
            self._copy(path)

    def _git(self, *arguments: str, text: str = "") -> str:
        places = ("-C", str(self.tree), f"--git-dir={self._repository}", "--work-tree=.")
        return _git(*places, *arguments, text=text, own=True)


def _without_git() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}


def _git(*arguments: str, text: str = "", own: bool = False, check: bool = True) -> str:
    try:
        done = subprocess.run(
            ["git", *arguments],
            input=text.encode(errors="surrogateescape"),
            capture_output=True,
            env={**_without_git(), **_OWN_SETTINGS} if own else None,
        )
    except FileNotFoundError:
        raise TuningError("--agent needs git, which is not on the PATH") from None
    if check and done.returncode:
        raise TuningError(f"git failed: {done.stderr.decode(errors='replace').strip()}")
    return done.stdout.decode(errors="surrogateescape")
