"""Which names in a folder or an archive are data."""

from fnmatch import fnmatchcase

SEVERAL_PATTERNS = "for several, join a node for each with sn.concat"


class Pattern:
    """Without a slash it matches names at any depth; with one, whole paths. Case is ignored."""

    def __init__(self, text: str) -> None:
        if not isinstance(text, str):
            raise TypeError(f"pattern must be one string, got {text!r}; {SEVERAL_PATTERNS}")
        self.text = text
        self._parts = _parts(text) if "/" in text else ["**", *_parts(text)]

    def unmatched(self, subject: str, fix: str) -> FileNotFoundError:
        if "{" in self.text:
            fix = f"braces are not expanded; {SEVERAL_PATTERNS}"
        return FileNotFoundError(f"no {subject} matches {self.text!r}; {fix}")

    def matches(self, path: str) -> bool:
        if self.text == "*":
            return True
        if "/" not in self.text and len(self._parts) == 2:
            return fnmatchcase(path.rpartition("/")[2].lower(), self._parts[1])
        return _matches(_parts(path), self._parts)


def is_mac_metadata(path: str) -> bool:
    """Tell whether macOS has added this member to an archive. Its own tools hide these too."""
    name = path.rpartition("/")[2]
    return name.startswith("._") or name == ".DS_Store" or path.startswith("__MACOSX/")


def _parts(path: str) -> list[str]:
    return [part for part in path.lower().split("/") if part not in ("", ".")]


def _matches(names: list[str], parts: list[str]) -> bool:
    if not parts or not names:
        return not parts and not names
    if parts[0] == "**":
        rest = parts[1:] or ["*"]
        return any(_matches(names[skipped:], rest) for skipped in range(len(names)))
    return fnmatchcase(names[0], parts[0]) and _matches(names[1:], parts[1:])
