"""What a URL is, and which of its parts may be shown."""

import re
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import quote, unquote

from spdl_nodes.engine.errors import without_credentials

_SCHEME = re.compile(r"(?:[a-zA-Z][\w+.-]+::)*([a-zA-Z][\w+.-]+)://")
# People paste passwords with a slash in them as they are, so a colon that no port follows counts.
_USER = re.compile(r"://((?:[^/:@\[]*:(?!\d*(?:[/?#]|$))[^@]*|[^/?#@]*)(?:@[^/?#@]*)*)@")
SECRET_NAME = re.compile("key|secret|token|pass|auth|cookie|header|cred|sas|connection", re.I)
_DRIVE_HOSTS = ("drive.google.com", "docs.google.com", "drive.usercontent.google.com")
#: For each way to sign a URL: the parameters that show it, and all that it adds.
_SIGNATURES = [
    ({"x-amz-signature"}, re.compile("x-amz-.*")),
    ({"x-goog-signature"}, re.compile("x-goog-.*")),
    (
        {"signature"},
        re.compile("signature|expires|policy|key-pair-id|(aws|google)access(key)?id|x-amz-.*"),
    ),
    ({"sig", "sv"}, re.compile("sig|s[vertpi]|s[ip]p|spr|ss|srt|sk(oid|tid|[tesv])")),
]


def scheme_of(path: str) -> str:
    """Return the scheme in lower case, or "" for a local path."""
    match = _SCHEME.match(path)
    return match[1].lower() if match else ""


def is_url(path: object) -> bool:
    """Tell whether `path` names something that is not on this machine."""
    return isinstance(path, str) and scheme_of(path) not in ("", "file")


def is_web(url: str) -> bool:
    return url[:8].lower().startswith(("http://", "https://"))


def is_drive(url: str) -> bool:
    return is_web(url) and url.split("/", 3)[2].lower() in _DRIVE_HOSTS


def split_user(url: str) -> tuple[str, str]:
    """Return `url` without its `user:password`, and that."""
    if "@" in url and (match := _USER.match(url, max(0, url.find("://")))):
        return f"{url[: match.start()]}://{url[match.end() :]}", match[1]
    return url, ""


def split_query(url: str) -> tuple[str, str]:
    """Return `url` up to its query, and the rest. Off the web, a lone "?" is a wildcard."""
    start = url.find("://") + 3 + len(split_user(url)[1])
    match = re.compile("[?#]" if is_web(url) else r"\?[^/?=]+=").search(url, start)
    return (url[: match.start()], url[match.start() :]) if match else (url, "")


def join(folder: str, relative: str) -> str:
    """Return the URL of a file below `folder`, with the folder's query, which may grant access."""
    base, query = split_query(folder)
    relative = quote(relative, errors="surrogateescape") if is_web(folder) else relative
    return f"{base.removesuffix('/')}/{relative}{query}"


def redact(url: str) -> str:
    """Return `url` without its user, password and query.

    >>> redact("https://me:secret@host/a.tar?X-Amz-Signature=123")
    'https://host/a.tar'
    """
    if "://" not in url:
        return url
    base, query = split_query(url)
    if is_drive(url) and (file_id := re.search(r"[?&](id=[\w-]+)", query)):
        return f"{base}?{file_id[1]}"
    return "::".join(split_user(each)[0] for each in re.split(r"::(?=\w+://)", base))


def unsigned(url: str) -> str:
    """Return what stays the same when `url` is signed anew. It may still hold other secrets."""
    url, user = split_user(url)
    base, query = split_query(url)
    if user:  # It can decide which file that is, as Azure's container does.
        base = base.replace("://", f"://{user.partition(':')[0]}@", 1)
    pairs = [(pair.partition("=")[0].lower(), pair) for pair in query[1:].split("&")]
    for markers, added in _SIGNATURES:
        if markers <= {name for name, _ in pairs}:
            pairs = [(name, pair) for name, pair in pairs if not added.fullmatch(name)]
    return f"{base}?{'&'.join(pair for _, pair in pairs)}".removesuffix("?")


def scrub(text: str, url: str, options: Mapping[str, Any]) -> str:
    """Return a library's message without any query, or any secret of `url` and `options`."""
    user, query = split_user(url)[1], split_query(url)[1]
    secrets = {user, user.partition(":")[2], *_secret_values(options, False)}
    secrets |= {value for value in re.findall("=([^&]*)", query) if len(value) >= 8}
    secrets |= {form(each) for each in secrets for form in (unquote, _escaped)}
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= 4:
            text = text.replace(secret, "***")
    return without_credentials(text)[:1000]


def _escaped(text: str) -> str:
    return repr(text)[1:-1]


def _secret_values(value: Any, is_secret: bool) -> Iterator[str]:
    if isinstance(value, Mapping):
        for name, each in value.items():
            yield from _secret_values(each, is_secret or bool(SECRET_NAME.search(str(name))))
    elif isinstance(value, list | tuple):
        for each in value:
            yield from _secret_values(each, is_secret)
    elif is_secret and isinstance(value, str):
        yield from (value, *value.split()[-1:])  # The second is the token of "Bearer token".
