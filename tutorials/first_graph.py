# %% [markdown]
# # A first graph
#
# A loader is a chain of nodes: a source, then operations. Run this file with Python, or cell by
# cell in an editor that knows `# %%`.

# %%
import json
import tempfile
from pathlib import Path

import torch
from torchcodec.encoders import JpegEncoder

import spdl_nodes as sn
from spdl_nodes import vision as V

# %% [markdown]
# ## Chain operations
#
# Any list or dataset is a source. Each method returns a new node, and nothing runs until you
# iterate. `workers=2` runs the function on two threads and keeps the order.

# %%
squares = sn.source(range(10)).map(lambda x: x * x, workers=2).batch(4)
print("squares:", list(squares))

# %% [markdown]
# ## Each loop is an epoch
#
# The order depends on the seed and the epoch, and on nothing else.

# %%
shuffled = sn.source(range(10)).shuffle(seed=0)
for epoch in range(2):
    print(f"epoch {epoch}:", list(shuffled))

shuffled.set_epoch(0)
print("epoch 0 again:", list(shuffled))

# %% [markdown]
# ## Load images
#
# `image_folder` reads one sub-folder a class. Here is a small folder to read.

# %%
scratch = tempfile.TemporaryDirectory()
for name, level in ("dark", 0), ("light", 128):
    folder = Path(scratch.name, name)
    folder.mkdir()
    for index in range(8):
        pixels = torch.randint(level, level + 128, (3, 96, 128), dtype=torch.uint8)
        JpegEncoder(pixels).to_file(folder / f"{index}.jpg")

# %% [markdown]
# `.fields` turns each list of samples into a dict of tensors. It reads, decodes, crops and flips
# each image in one native call. `.prefetch` prepares batches while your loop computes.


# %%
def make_loader():
    return (
        sn.image_folder(scratch.name)
        .shuffle(seed=0)
        .batch(4)
        .fields(image=[V.RandomResizedCrop(64), V.RandomHorizontalFlip()], workers=2)
        .prefetch(2)
    )


loader = make_loader()
batches = iter(loader)
batch = next(batches)
print("batch:", batch["image"].dtype, tuple(batch["image"].shape), batch["label"].tolist())

# %% [markdown]
# ## Stop and resume
#
# The state counts the batches that you have received, not those that were prefetched. A new graph
# that loads it gives the same remaining batches, with the same random crops.

# %%
saved = json.dumps(loader.state_dict())
resumed = make_loader()
resumed.load_state_dict(json.loads(saved))
same = [torch.equal(a["image"], b["image"]) for a, b in zip(batches, resumed, strict=True)]
print("same after resuming:", same)

# %% [markdown]
# `close()`, or a `with` block, stops a graph's threads. So does garbage collection.

# %%
loader.close()
resumed.close()
scratch.cleanup()
