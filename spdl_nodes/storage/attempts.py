"""The one retry loop, and the one place where a failure becomes the user's error."""

import logging
from collections.abc import Callable
from random import SystemRandom
from time import monotonic
from typing import TypeVar

from spdl_nodes.storage.cancel import Cancel
from spdl_nodes.storage.client import Client, client_for
from spdl_nodes.storage.errors import (
    Denied,
    DownloadError,
    Failure,
    Missing,
    ObjectChanged,
    Offline,
    Transient,
    Unreachable,
    with_type,
)
from spdl_nodes.storage.options import Retries, Storage
from spdl_nodes.storage.urls import redact, scrub

R = TypeVar("R")

_LONGEST_BACKOFF = 10.0
_log = logging.getLogger("spdl_nodes")
# Not the global generator: a retry must not change the user's draws, and ranks must differ.
_jitter = SystemRandom()


def attempt(
    action: Callable[[Client], R],
    url: str,
    storage: Storage,
    cancel: Cancel,
    retries: Retries | None = None,
) -> R:
    """Return what `action` does, once it succeeds.

    The error has no cause or context, only their scrubbed text: libraries quote whole URLs.
    """
    retries = retries or storage.retries
    failures, first_failed = 0, 0.0
    refused: Client | None = None
    while True:
        cancel.check()
        client = client_for(url, storage, refused)
        failure: Failure
        try:
            return action(client)
        except (ObjectChanged, MemoryError):
            raise
        except Failure as raised:
            failure = raised.with_traceback(None)
        except Exception as raised:
            failure = Failure(with_type(raised))
        cancel.check()
        name, reason = redact(url), scrub(str(failure), url, client.options)
        if isinstance(failure, Missing):
            raise FileNotFoundError(f"there is no {name} ({reason}); check the URL")
        if isinstance(failure, Denied):
            if refused is None and (client.finds_credentials or storage.is_renewable):
                refused = client
                continue
            raise PermissionError(
                f"access to {name} was refused ({reason}); check the credentials in "
                "storage_options=, or whether the link has expired"
            )
        if not isinstance(failure, Transient):
            raise DownloadError(f"could not read {name}: {reason}")
        failures, first_failed = failures + 1, first_failed or monotonic()
        longest = min(retries.backoff * 2 ** min(failures - 1, 40), _LONGEST_BACKOFF)
        wait = max(failure.retry_after, 0) + longest * _jitter.uniform(0.5, 1)
        error = Offline if isinstance(failure, Unreachable) else DownloadError
        if failures > retries.times:
            raise error(
                f"could not read {name}: {reason}. That was attempt {failures} in a row; if the "
                "server does recover, raise retries="
            )
        if monotonic() + wait > first_failed + retries.deadline:
            raise error(
                f"could not read {name}: {reason}. Waiting {wait:.1f} s for attempt {failures + 1} "
                f"would pass the deadline of {retries.deadline} s; to wait longer, pass "
                "retries={'deadline': seconds}"
            )
        level = logging.WARNING if wait > 2 else logging.INFO
        _log.log(level, "Retrying %s in %.1f s: %s", name, wait, reason)
        cancel.sleep(wait)
