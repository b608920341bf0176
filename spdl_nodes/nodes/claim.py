"""Guards the objects that hold their own position, which two graphs cannot share."""

import weakref
from typing import Any

from spdl_nodes.engine.run import Run


class Claim:
    """There is one for each such object, shared by all the nodes over it."""

    def __init__(self, subject: Any) -> None:
        self._subject = subject
        self._used = False
        self._holder: weakref.ref[Run] | None = None

    @staticmethod
    def on(subject: Any) -> "Claim":
        return _CLAIMS.setdefault(id(subject), Claim(subject))

    def __reduce__(self) -> tuple[Any, ...]:
        return Claim.on, (self._subject,)

    def use_up(self) -> None:
        """Claim an iterator, which can be read only once."""
        if self._used:
            raise RuntimeError(
                f"this {type(self._subject).__name__} is an iterator and has been read already, so "
                "it cannot serve another epoch or graph. Give sn.source a list, or the generator "
                "function instead of the generator."
            )
        self._used = True

    def hold(self, run: Run) -> None:
        """Claim a node for as long as `run` is open."""
        holder = self._holder() if self._holder else None
        if holder is not None and not holder.closed:
            raise RuntimeError(
                f"this {type(self._subject).__name__} is in use by a running graph. Close that "
                "graph first, make a second node, or use .fork() to read it twice in one graph."
            )
        self._holder = weakref.ref(run)


_CLAIMS: weakref.WeakValueDictionary[int, Claim] = weakref.WeakValueDictionary()
