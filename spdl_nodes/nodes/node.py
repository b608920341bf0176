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

    Chaining returns a new graph and leaves this one as it is. Transforms take the `Options` that
    docs/nodes.md lists, keep the order, and raise on failure unless told otherwise.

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
        self, factory: Callable[Concatenate[Node[T], P], U], *args: P.args, **kwargs: P.kwargs
    ) -> U:
        """Return `factory(self, *args, **kwargs)`, to chain a node or a function of your own."""
        return factory(self._as_operation(), *args, **kwargs)
