"""A detached worktree with the user's history and present files, for an agent to edit.

It belongs to a clone that borrows the user's objects. A worktree of their own repository would
share its branches, stash and configuration, and no hook sees all changes to those.
"""

import os
import shutil
import subprocess
from pathlib import Path
from typing import Self

from spdl_nodes.tuning.records import TuningError

#: Of the files that git neither tracks nor ignores, only code is copied. The rest may be data.
_CODE = (".py", ".yaml", ".yml", ".json", ".toml")
_LARGEST_CODE = 1 << 20
_IDENTITY = {"user.name": "spdl-nodes tune", "user.email": "tune@localhost"}


class Scratch:
    def __init__(self, folder: Path) -> None:
        found = _git("rev-parse", "--show-toplevel", check=False).strip()
        if not found:
            raise TuningError("--agent needs a git repository: run the command inside yours")
        self.root, self._folder = Path(found).resolve(), folder
        self.tree, self._clone = folder / "spdl-nodes-tune", folder / "clone.git"

    def __enter__(self) -> Self:
        self._remove()  # What a killed run has left.
        try:
            self._create()
        except BaseException:
            self._remove()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        self._remove()

    def place_of(self, path: str | Path) -> Path:
        """Return where a path of the user's tree is in this one."""
        full = Path(path).resolve()
        return self.tree / full.relative_to(self.root) if full.is_relative_to(self.root) else full

    def environment(self) -> dict[str, str]:
        """For git in the tree: none of the user's hooks, and no way up to their checkout."""
        settings = {**_IDENTITY, "core.hooksPath": os.devnull, "gc.auto": "0"}
        off = ("commit.gpgSign", "core.fsmonitor", "core.sparseCheckout", "submodule.recurse")
        settings |= dict.fromkeys(off, "false")
        variables = {name: text for name, text in os.environ.items() if not name.startswith("GIT_")}
        variables["GIT_CEILING_DIRECTORIES"] = str(self._folder)
        variables["GIT_CONFIG_COUNT"] = str(len(settings))
        for number, (key, value) in enumerate(settings.items()):
            variables |= {f"GIT_CONFIG_KEY_{number}": key, f"GIT_CONFIG_VALUE_{number}": value}
        return variables

    def hold(self, patch: str) -> None:
        """Make the tree the user's code with `patch`, and nothing else."""
        self.tree.mkdir(exist_ok=True)
        shutil.rmtree(link := self.tree / ".git", ignore_errors=True)
        link.write_bytes(b"gitdir: " + os.fsencode(self._git_folder) + b"\n")
        for lock in Path(self._git_folder).glob("*.lock"):  # The agent was stopped inside git.
            lock.unlink()
        self._git("update-ref", "--no-deref", "HEAD", self._base)  # It may be on a branch by now.
        self._git("read-tree", "--reset", "-u", self._base)
        self._git("clean", "-q", "-ffdx")
        if patch:
            self._git("apply", "--index", "--whitespace=nowarn", text=patch)

    def patch(self) -> str:
        """Return all that differs from the user's code, committed or not."""
        self._git("add", "--all")
        caches = ":(exclude,glob)**/__pycache__/**"
        return self._git("diff-index", "--cached", "--binary", self._base, "--", caches)

    def _create(self) -> None:
        self._make_clone()
        head = self._git_in(self.root, "rev-parse", "--verify", "-q", "HEAD", check=False)
        head = head or self._in_clone("commit-tree", "-m", "Nothing", self._in_clone("mktree"))
        self._in_clone("worktree", "add", "--detach", "--no-checkout", self.tree, head)
        self._git_folder = self._git_in(self.tree, "rev-parse", "--absolute-git-dir")
        self._copy(self.root)
        self._git("add", "--all", "--force")
        files, message = self._git("write-tree").strip(), "The code as the user has it"
        self._base = self._git("commit-tree", "-p", head, "-m", message, files).strip()
        self.hold("")

    def _make_clone(self) -> None:
        """Not by `git clone`, which copies a shallow repository, and fails if it is partial too."""
        self._folder.mkdir(parents=True)
        shared = self.root / self._git_in(self.root, "rev-parse", "--git-common-dir")
        hashing = self._git_in(self.root, "rev-parse", "--show-object-format")
        self._in_clone("init", "--bare", "--template=", f"--object-format={hashing}")
        (self._clone / "objects/info/alternates").write_bytes(os.fsencode(shared / "objects"))
        if (shared / "shallow").exists():
            shutil.copy(shared / "shallow", self._clone)

    def _remove(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)

    def _copy(self, repository: Path) -> None:
        tracked = self._listed(repository)
        others = self._listed(repository, "--others", "--exclude-standard")
        for name in filter(None, tracked):
            self._copy_file(repository / name)
        for path in (repository / name for name in others if name.endswith(_CODE)):
            is_ours = path.is_relative_to(self._folder.parent)
            if not is_ours and path.lstat().st_size <= _LARGEST_CODE:
                self._copy_file(path)

    def _listed(self, repository: Path, *options: str) -> list[str]:
        command = ("-C", str(repository), "ls-files", "-z", *options)
        return _git(*command, environment=self.environment()).split("\0")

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
        places = ("-C", str(self.tree), f"--git-dir={self._git_folder}", "--work-tree=.")
        return _git(*places, *arguments, text=text, environment=self.environment())

    def _in_clone(self, *arguments: str | Path) -> str:
        return self._git_in(self._folder, f"--git-dir={self._clone}", *arguments)

    def _git_in(self, place: Path, *arguments: str | Path, check: bool = True) -> str:
        return _git("-C", place, *arguments, environment=self.environment(), check=check).strip()


def _git(
    *arguments: str | Path,
    text: str = "",
    environment: dict[str, str] | None = None,
    check: bool = True,
) -> str:
    try:
        done = subprocess.run(
            ["git", *arguments],
            input=text.encode(errors="surrogateescape"),
            capture_output=True,
            env=environment,
        )
    except FileNotFoundError:
        raise TuningError("--agent needs git, which is not on the PATH") from None
    if check and done.returncode:
        raise TuningError(f"git failed: {done.stderr.decode(errors='replace').strip()}")
    return done.stdout.decode(errors="surrogateescape")
