"""A file's header and rows, for code that looks at `loader.reader`."""

import os
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from spdl_nodes import beton
from spdl_nodes.beton._contents import ALLOCATION, HEADER, parse_fields
from spdl_nodes.beton._reader import BetonReader, read_beton
from spdl_nodes.ffcv import fields
from spdl_nodes.io import File

_WITH_DECODER = {
    getattr(beton, name): getattr(fields, name) for name in beton.__all__ if name != "Field"
}


class Reader:
    """What a file's header and rows say."""

    def __init__(
        self, fname: str | os.PathLike[str], custom_handlers: Mapping[str, Any] | None = None
    ) -> None:
        self.file_name = fname
        node = read_beton(File(fname), custom_fields=custom_handlers, indexed=True)
        assert isinstance(node, BetonReader)
        self._node = node
        self.num_samples = len(node)
        if not self.num_samples:
            raise ValueError(f"{os.fspath(fname)} has no samples; write it again")
        contents = node._dataset.contents(0)
        kinds = {name: type(field) for name, field in contents.fields.items()}
        #: The fields, by name.
        self.handlers = parse_fields(
            contents.head, {name: _WITH_DECODER.get(kind, kind) for name, kind in kinds.items()}
        )
        self.field_names, self.num_fields = list(kinds), len(kinds)
        self.page_size = contents.page_size
        #: A row for each sample, with the columns "f0", "f1" and so on.
        self.metadata = contents.rows

    @cached_property
    def alloc_table(self) -> NDArray[Any]:
        """The `"sample_id"`, `"ptr"` and `"size"` of each blob."""
        files = self._node._dataset
        offset = HEADER.unpack_from(files.contents(0).head)[-1]
        return np.fromfile(files.locations[0].name, ALLOCATION, offset=offset)
