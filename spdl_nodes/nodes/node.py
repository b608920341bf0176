"""`Node`. Its chaining methods are in `*_methods.py`, and import their operations when called."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, TypeVar

from spdl_nodes.nodes.buffer_methods import BufferMethods
from spdl_nodes.nodes.file_methods import FileMethods
from spdl_nodes.nodes.group_methods import GroupMethods
from spdl_nodes.nodes.order_methods import OrderMethods
from spdl_nodes.nodes.transform_methods import TransformMethods

if TYPE_CHECKING:
    from spdl_nodes.nodes.operation import Operation

T = TypeVar("T", covariant=True)
U = TypeVar("U")
P = ParamSpec("P")


class Node(OrderMethods[T], TransformMethods[T], GroupMethods[T], BufferMethods[T], FileMethods[T]):
    """A graph of operations, and its root: `for item in node` is one epoch.

    Chaining returns a new graph and leaves this one as it is. Unless its method says otherwise, an
    operation keeps the order, saves only a position, and reads nothing again on a resume.

    The methods with `**options` take these:

    - `workers`: 0 runs on the pulling thread; or a count, or "auto".
    - `backend`: "thread", "process", "interpreter" or a `concurrent.futures.Executor`.
    - `ordered`: False gives items as they finish. A resume still loses and repeats none.
    - `key`: the one field of each item to apply the function to.
    - `name`: the stage's name in errors and `stats()`.
    - `timeout`: the seconds allowed for one call.
    - `on_error`: "raise", "skip", or for a map over an indexed input "replace".
    - `catch`: the errors that `on_error` applies to, by default `Exception`.
    - `max_failures`: how many to tolerate in an epoch, as a count or a `Fraction` of the items.

    For a node of your own, subclass this, pass the inputs to `__init__`, and define `next`. With
    `reset` and `get_state` for its own state it resumes at once, and without them by replaying
    its epoch. The inputs' positions are saved for you.

    >>> class RunningSum(Node):
    ...     def reset(self, initial_state=None):
    ...         self.total = initial_state["total"] if initial_state else 0
    ...     def next(self):
    ...         self.total += next(self.input)
    ...         return self.total
    ...     def get_state(self):
    ...         return {"total": self.total}
    >>> list(sn.source([1, 2, 3]).apply(RunningSum))
    [1, 3, 6]
    """

    #: The nodes that it reads. The first is also `input`.
    inputs: tuple[Node[Any], ...] = ()

    def __init__(self, *inputs: Node[Any]) -> None:
        self.inputs = inputs
        if inputs:
            #: The first input.
            self.input = inputs[0]

    def _as_operation(self) -> Operation[T]:
        from spdl_nodes.nodes.user_node import UserNode

        return UserNode(self)

    def apply(
        self, factory: Callable[Concatenate[Node[T], P], U], /, *args: P.args, **kwargs: P.kwargs
    ) -> U:
        """Return `factory(self, *args, **kwargs)`, to chain a node or a function of your own.

        >>> list(sn.source("abc").apply(lambda node, n: node.skip(n).take(n), 1))
        ['b']
        """
        return factory(self._as_operation(), *args, **kwargs)
