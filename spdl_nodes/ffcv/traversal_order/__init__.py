"""For an order of your own. `OrderOption` has the built-in ones."""

from spdl_nodes.ffcv.traversal_order.base import TraversalOrder

__all__ = ["TraversalOrder"]
