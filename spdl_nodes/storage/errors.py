"""The errors of storage. All that users see are `OSError`s, and none holds a credential."""


class DownloadError(OSError):
    """A request failed, and retrying did not or could not help."""


class ObjectChanged(OSError):
    """A file is no longer the one whose first part was read."""


def changed(name: str, before: str, now: str) -> ObjectChanged:
    return ObjectChanged(
        f"{name} has changed since its first part was read (it was {before}, and is {now}), so "
        "the rest would not fit; restore the file, or start the epoch again"
    )
