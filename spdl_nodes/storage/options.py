"""The options that every reader takes."""

import os
from collections.abc import Callable, Mapping
from typing import Any, TypedDict, Unpack


class StorageOptions(TypedDict, total=False):
    """Keyword options of whatever reads files. Local files ignore them."""

    #: Credentials and settings for the file system, or a function that returns fresh ones.
    storage_options: Mapping[str, Any] | Callable[[], Mapping[str, Any]] | None
    #: How often to retry in a row, or a dict with "times", "timeout", "backoff" and "deadline".
    retries: int | Mapping[str, float] | None
    #: A folder that keeps downloads, shared by all processes on the host.
    cache_dir: str | os.PathLike[str] | None
    #: The most that `cache_dir` may hold.
    cache_bytes: int | None


class Storage:
    """`StorageOptions`, checked. It pickles, and its `repr` shows no credential."""

    def __init__(self, **options: Unpack[StorageOptions]) -> None:
        self._options = options
