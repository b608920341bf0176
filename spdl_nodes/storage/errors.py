"""The errors of storage. All that users see are `OSError`s, and none holds a credential."""


class DownloadError(OSError):
    """A request failed, and retrying did not or could not help."""


class Offline(DownloadError):
    """No connection to the server could be made."""


class ObjectChanged(OSError):
    """A file is no longer the one whose first part was read."""


def changed(name: str, before: str, now: str) -> ObjectChanged:
    return ObjectChanged(
        f"{name} has changed since its first part was read (it was {before}, and is {now}), so "
        "the rest would not fit; restore the file, or build the graph again"
    )


class Failure(Exception):
    """Why one attempt failed. `attempt` turns the last of them into the user's error."""


class Transient(Failure):
    def __init__(self, reason: str, retry_after: float = 0.0) -> None:
        super().__init__(reason)
        self.retry_after = retry_after


class Unreachable(Transient):
    """No connection was made, so the server has said nothing."""


class Missing(Failure):
    pass


class Denied(Failure):
    """Fresh credentials may help."""


class PastTheEnd(Failure):
    """The file is no longer than the offset that was asked for."""


def with_type(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".removesuffix(": ")
