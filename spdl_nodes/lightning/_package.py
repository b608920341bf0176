"""Lightning comes as two packages whose classes do not mix. Use the one that the program does."""

import sys
from typing import TYPE_CHECKING

from spdl_nodes.io._extras import require

if TYPE_CHECKING:
    import lightning.pytorch as pl
elif "pytorch_lightning" in sys.modules and "lightning" not in sys.modules:
    import pytorch_lightning as pl
else:
    pl = require("lightning.pytorch", extra="lightning")

__all__ = ["pl"]
