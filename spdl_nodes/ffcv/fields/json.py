import json
from typing import Any

import numpy as np
import torch

from spdl_nodes import beton
from spdl_nodes.ffcv.fields.bytes import BytesField


class JSONField(beton.JSONField, BytesField):
    """A loader gives it as bytes, for `unpack`."""

    _type_id = beton.JSONField._type_id

    @staticmethod
    def unpack(batch: Any) -> Any:
        """Return the value in one row of bytes, or a list of those in a batch."""
        rows = batch.numpy(force=True) if isinstance(batch, torch.Tensor) else np.asarray(batch)
        if rows.ndim == 1:
            return json.loads(rows.tobytes().partition(b"\0")[0])
        return list(map(JSONField.unpack, rows))
