"""A detached worktree of the user's repository, for an agent to edit.

It starts at a commit that holds the user's files as they are now. No branch refers to that commit,
so git collects it in time.
"""

import os
import shlex
import shutil
import subprocess
from pathlib import Path
from typing import Self

from spdl_nodes.tuning.records import TuningError

#: Of the files that git neither tracks nor ignores, only code is copied. The rest may be data.
_CODE = (".py", ".yaml", ".yml", ".json", ".toml")
_LARGEST_CODE = 1 << 20
_IDENTITY = {"user.name": "spdl-nodes tune", "user.email": "tune@localhost"}
# Worktrees share their branches, tags and stash, so this hook keeps the agent from moving them.
_REFERENCE_HOOK = """#!/bin/sh
if [ "$1" = prepared ] && grep -q ' refs/' && [ "$(git rev-parse --git-common-dir)" -ef {} ]; then
    echo "Branches, tags and the stash are the user's. Just edit the files." >&2
    exit 1
fi
"""


class Scratch:
    def __init__(self, folder: Path) -> None:
        found = _git("rev-parse", "--show-toplevel", check=False).strip()
        if not found:
            raise TuningError("--agent needs a git repository: run the command inside yours")
        self.root, self._folder = Path(found).resolve(), folder
        self.tree, self._hooks = folder / "spdl-nodes-tune", folder / "hooks"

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
        settings = {**_IDENTITY, "core.hooksPath": str(self._hooks), "gc.auto": "0"}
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
        self._hooks.mkdir(parents=True)
        shared = self.root / self._users_git("rev-parse", "--git-common-dir")
        hook = self._hooks / "reference-transaction"
        hook.write_bytes(os.fsencode(_REFERENCE_HOOK.format(shlex.quote(str(shared)))))
        hook.chmod(0o755)
        head = self._users_git("rev-parse", "--verify", "-q", "HEAD", check=False)
        head = head or self._users_git("commit-tree", "-m", "Nothing", self._users_git("mktree"))
        self._users_git("worktree", "add", "--detach", "--no-checkout", str(self.tree), head)
        self._git_folder = self._users_git("-C", str(self.tree), "rev-parse", "--absolute-git-dir")
        self._copy(self.root)
        self._git("add", "--all", "--force")
        files, message = self._git("write-tree").strip(), "The code as the user has it"
        self._base = self._git("commit-tree", "-p", head, "-m", message, files).strip()
        self.hold("")

    def _remove(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)
        # Not `prune`, which would also forget the user's worktrees on disks that are not mounted.
        self.tree.parent.mkdir(parents=True, exist_ok=True)  # Or git cannot resolve the path.
        self._users_git("worktree", "remove", "--force", "--force", str(self.tree), check=False)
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
        places = ("-C", str(self.tree), f"--git-dir={self._git_folder}", "--work-tree=.")
        return _git(*places, *arguments, text=text, environment=self.environment())

    def _users_git(self, *arguments: str, check: bool = True) -> str:
        place = ("-C", str(self.root))
        return _git(*place, *arguments, environment=self.environment(), check=check).strip()


def _git(
    *arguments: str, text: str = "", environment: dict[str, str] | None = None, check: bool = True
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
