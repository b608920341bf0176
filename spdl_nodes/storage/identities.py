"""What a state knows remote files by."""

import re
from collections import defaultdict
from collections.abc import Sequence
from urllib.parse import urlsplit

from spdl_nodes.storage.urls import SECRET_NAME, is_web, redact, split_query, unsigned

_MAY_ROTATE = re.compile(rf"{SECRET_NAME.pattern}|sig|expir|hmac|nonce|session|jwt", re.I)
_SERVER = "://"


def identities(urls: Sequence[str]) -> list[str]:
    """Return for each URL a text that survives a new signature, token or server. Hash it.

    That is its path, and where paths are equal, as little more as tells the URLs apart.
    """
    found = [_path(url) for url in urls]
    groups: defaultdict[str, list[int]] = defaultdict(list)
    for number, path in enumerate(found):
        groups[path].append(number)
    for numbers in groups.values():
        if len(numbers) > 1:
            traits = _differences([_traits(urls[number]) for number in numbers])
            for number, text in zip(numbers, traits, strict=True):
                found[number] += text
    return found


def _path(url: str) -> str:
    # A web server's name and port may change between runs. A bucket's name is part of the path.
    name = redact(url)
    return urlsplit(name).path + split_query(name)[1] if is_web(name) else name


def _traits(url: str) -> dict[str, str]:
    base, query = split_query(unsigned(url))
    traits: defaultdict[str, str] = defaultdict(str)
    for pair in query[1:].split("&"):
        name, has_value, _ = pair.partition("=")
        traits[name if has_value else ""] += f"&{pair}"
    return {**traits, _SERVER: f"&{base}"}


def _differences(files: list[dict[str, str]]) -> list[str]:
    names = dict.fromkeys(name for traits in files for name in traits)
    texts, distinct = [""] * len(files), 1
    most = len({tuple(traits.items()) for traits in files})
    for name in sorted(names, key=lambda name: (bool(_MAY_ROTATE.search(name)), name == _SERVER)):
        longer = [text + traits.get(name, "") for text, traits in zip(texts, files, strict=True)]
        if (count := len(set(longer))) > distinct:
            texts, distinct = longer, count
        if distinct == most:
            break
    return texts
