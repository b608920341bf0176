from spdl_nodes.ffcv.loader.loader import Loader, OrderOption

__all__ = ["Loader", "OrderOption"]
