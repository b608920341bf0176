"""The loader, and the orders that it knows."""

from spdl_nodes.ffcv.loader.loader import Loader, OrderOption

__all__ = ["Loader", "OrderOption"]
