"""What a URL is, and which of its parts may be shown."""

import re

_SCHEME = re.compile(r"(?:[a-zA-Z][\w+.-]+::)*([a-zA-Z][\w+.-]+)://")


def scheme_of(path: str) -> str:
    """Return the scheme in lower case, or "" for a local path."""
    match = _SCHEME.match(path)
    return match[1].lower() if match else ""


def is_url(path: object) -> bool:
    """Tell whether `path` names something that is not on this machine."""
    return isinstance(path, str) and scheme_of(path) not in ("", "file")


def redact(url: str) -> str:
    """Return `url` without its user, password and query."""
    return re.sub(r"://[^/]*@", "://", url).partition("?")[0] if is_url(url) else url
