# %% [markdown]
# # The drop-in, sharding and exact resume
#
# Keep your dataset and change one import. Then split it among ranks, stop in the middle of an
# epoch, and go on with another number of ranks.

# %%
from itertools import islice

import matplotlib.pyplot as plt
import torch

import spdl_nodes as sn


class Noisy(torch.utils.data.Dataset):
    """Stands for your dataset: each read is augmented at random."""

    def __len__(self):
        return 48

    def __getitem__(self, index):
        return index + torch.rand(()) / 2


# %% [markdown]
# ## The drop-in
#
# `sn.DataLoader` takes torch's arguments, and for the same seed gives the same batches.


# %%
def make_loader(kind=sn.DataLoader):
    torch.manual_seed(0)
    return kind(Noisy(), batch_size=4, shuffle=True, num_workers=2)


theirs = torch.stack(list(make_loader(torch.utils.data.DataLoader)))
ours = torch.stack(list(make_loader()))
print("same as torch's:", torch.equal(ours, theirs))

# %% [markdown]
# It also has a state. A new loader that loads it reads no sample again, and makes the random
# draws that the first would have made.

# %%
loader = make_loader()
before = list(islice(loader, 5))
state = loader.state_dict()  # Save it beside the model's.
loader.close()

loader = make_loader()
loader.load_state_dict(state)
resumed = torch.stack(before + list(loader))
print("same after a stop:", torch.equal(resumed, theirs))

# %% [markdown]
# ## A graph on several ranks
#
# In a graph, a random draw depends on the sample's place in the epoch, and not on the worker or
# rank that makes it. `sn.seeded` does that for code that draws from torch's generator.
#
# Under torchrun, `.shard()` needs no arguments. Here one process plays all the ranks.

# %%
GLOBAL_BATCH = 12


def make_rank(rank, world_size):
    return (
        sn.source(range(48))
        .shuffle(seed=0)
        .shard(rank, world_size)
        .random_map(sn.seeded(Noisy().__getitem__), workers=2)
        .batch(GLOBAL_BATCH // world_size)
        .collate()
    )


two = [make_rank(rank, 2) for rank in range(2)]
steps = list(islice(zip(*two, strict=True), 2))
state = two[0].state_dict()

# %% [markdown]
# The state is one position in the epoch, so rank 0's serves any rank of any world size. After a
# filter or over a stream each rank has a state of its own, which `sn.Checkpoint` gathers.

# %%
three = [make_rank(rank, 3) for rank in range(3)]
for node in three:
    node.load_state_dict(state)
steps += zip(*three, strict=True)

# Rank r has the samples r, r + world size, ... of each global batch.
together = torch.stack([torch.stack(batches, dim=1).flatten() for batches in steps])
alone = torch.stack(list(make_rank(0, 1)))
print("same as one rank that never stopped:", torch.equal(together, alone))

# %%
ranks = [[column % len(batches) for column in range(GLOBAL_BATCH)] for batches in steps]
figure, axes = plt.subplots(figsize=(7, 2.1), layout="constrained")
axes.imshow(ranks, cmap="Pastel1", vmax=8, aspect="auto")
for row, values in enumerate(together.tolist()):
    for column, value in enumerate(values):
        axes.text(column, row, f"{value:.1f}", ha="center", va="center")
axes.axhline(1.5, color="black")
labels = [f"step {step}, {len(batches)} ranks" for step, batches in enumerate(steps)]
axes.set(xticks=[], yticks=range(len(steps)), yticklabels=labels)
axes.set_title("Global batches, coloured by rank. The job restarts at the line.", size=10)
figure.savefig("resume.png")

# %% [markdown]
# Next: `text_packing.py`. `examples/ddp_train.py` does this in a real job, and
# `docs/distributed.md` has the rules.
