"""The options that every reader takes."""

import copy
import hashlib
import json
import os
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from numbers import Real
from typing import Any, TypedDict, Unpack

from spdl_nodes.engine.errors import whole_number

DEFAULT_CACHE_BYTES = 100 << 30
_CLIENT_VARIABLES = ("AWS_", "GOOGLE_", "STORAGE_EMULATOR", "SSL_CERT", "REQUESTS_CA")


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


@dataclass(frozen=True)
class Retries:
    #: Retries in a row that bring no new byte.
    times: int = 8
    #: Seconds that a server may stay silent.
    timeout: float = 15.0
    #: The longest first wait, in seconds. It doubles each time.
    backoff: float = 0.25
    #: No retry starts later than this many seconds after the first of those failures.
    deadline: float = 300.0

    @classmethod
    def of(cls, retries: Any) -> "Retries":
        if retries is None or retries is True:
            return cls()
        if not isinstance(retries, Mapping):
            return cls(0 if retries is False else whole_number("retries", retries))
        known = [field.name for field in fields(cls)]
        for name, value in retries.items():
            if name not in known:
                raise TypeError(f"retries has no setting {name!r}; it takes {', '.join(known)}")
            if name == "times":
                whole_number("retries['times']", value)
            elif not isinstance(value, Real) or not float(value) > 0:
                raise ValueError(f"retries[{name!r}] must be above 0 seconds, got {value!r}")
        # A socket refuses an endless timeout.
        return cls(**{name: min(value, 10**6) for name, value in retries.items()})


class Storage:
    """`StorageOptions`, checked. It pickles, and its `repr` shows no credential."""

    def __init__(self, **options: Unpack[StorageOptions]) -> None:
        if unknown := options.keys() - StorageOptions.__annotations__:
            known = ", ".join(StorageOptions.__annotations__)
            raise TypeError(f"unknown option {min(unknown)!r}; the options for storage are {known}")
        self._named = {name for name, value in options.items() if value is not None}
        given = options.get("storage_options")
        self._given = given if callable(given) else _as_dict({} if given is None else given)
        self.retries = Retries.of(options.get("retries"))
        folder, limit = options.get("cache_dir"), options.get("cache_bytes")
        if folder is None and limit is not None:
            raise ValueError("cache_bytes bounds cache_dir, which is not given")
        self.cache_dir = None if folder is None else os.path.abspath(os.path.expanduser(folder))
        if self.cache_dir and os.path.isfile(self.cache_dir):
            raise NotADirectoryError(f"cache_dir {self.cache_dir!r} is a file; give a folder")
        self.cache_bytes = (
            DEFAULT_CACHE_BYTES if limit is None else whole_number("cache_bytes", limit, least=1)
        )
        #: A cached file that was last checked before this is checked again.
        self.created_ns = time.time_ns()
        #: Equal for storages that can share a client. It survives pickling.
        self.client_key = _client_key(self._given)

    def over(self, base: "Storage") -> "Storage":
        """Return `base`, which listed a file, with the options that this one was given."""
        merged = copy.copy(base) if self._named else base
        if "storage_options" in self._named:
            merged._given, merged.client_key = self._given, self.client_key
        if "retries" in self._named:
            merged.retries = self.retries
        if "cache_dir" in self._named:
            merged.cache_dir, merged.cache_bytes = self.cache_dir, self.cache_bytes
            merged.created_ns = self.created_ns
        return merged

    @property
    def is_renewable(self) -> bool:
        return callable(self._given)

    def client_options(self) -> dict[str, Any]:
        return _as_dict(self._given() if callable(self._given) else self._given)


def _as_dict(options: Any) -> dict[str, Any]:
    if not isinstance(options, Mapping):
        raise TypeError(  # Without the value, which may be a secret.
            "storage_options must be a dict, or a function that returns one, "
            f"got {type(options).__name__}"
        )
    return dict(options)


def _client_key(options: Any) -> bytes:
    variables = {
        name: value
        for name, value in os.environ.items()
        if name.startswith(_CLIENT_VARIABLES) or name.lower().endswith("_proxy")
    }
    try:
        text = json.dumps([options, variables], sort_keys=True)
    except (TypeError, ValueError):  # Functions and objects cannot be compared.
        return os.urandom(16)
    return hashlib.sha256(text.encode()).digest()[:16]
