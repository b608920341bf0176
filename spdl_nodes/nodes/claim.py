"""Guards the objects that hold their own position, which two graphs cannot share."""

import weakref
from typing import Any

from spdl_nodes.engine.run import Run

_STARTS_KEPT = 4


class Claim:
    """There is one for each such object, shared by all the nodes over it."""

    def __init__(self, subject: Any) -> None:
        self._subject = subject
        self._used = False
        self._holder: weakref.ref[Run] | None = None
        #: For a node: the epoch that it is in, and its states at the starts of epochs and passes.
        self.epoch: int | None = None
        self.starts: dict[tuple[int, ...], Any] = {}

    @staticmethod
    def on(subject: Any) -> "Claim":
        return _CLAIMS.setdefault(id(subject), Claim(subject))

    def __reduce__(self) -> tuple[Any, ...]:
        return Claim.on, (self._subject,)

    def remember_start(self, which: tuple[int, ...], state: Any) -> None:
        self.starts[which] = state
        for old in list(self.starts)[1:-_STARTS_KEPT]:  # The first stays, to go back to.
            del self.starts[old]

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
