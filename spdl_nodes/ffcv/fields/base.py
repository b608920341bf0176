from abc import abstractmethod

from spdl_nodes import beton
from spdl_nodes.beton._fields import ARG_TYPE
from spdl_nodes.ffcv.pipeline.operation import Operation

__all__ = ["ARG_TYPE", "Field"]


class Field(beton.Field):
    """A field of `sn.beton` that a `Loader` can read."""

    @abstractmethod
    def get_decoder_class(self) -> type[Operation]:
        """Return the default decoder. A pipeline may start with any subclass of it."""


class Decoder(Operation):
    """The base of the built-in decoders, which can stand only at the start of a pipeline."""
