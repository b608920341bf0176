# %% [markdown]
# # Finding and fixing a bottleneck
#
# Every graph measures itself. This one has two slow stages, and each needs another cure.

# %%
import time

import matplotlib.pyplot as plt

import spdl_nodes as sn


def download(key):
    time.sleep(0.04)  # Stands for a request to a server.
    return key


def parse(key):
    return sum(key * number % 7 for number in range(40_000))  # Python, which holds the GIL.


def make_loader(downloads, **parsing):
    return (
        sn.source(range(64))
        .map(download, workers=downloads)
        .map(parse, **parsing)
        .batch(4)
        .prefetch(2, across_epochs=False)
    )


def measure(loader):
    """Run one epoch, print its statistics, and return them with the batches."""
    with loader:
        batches = list(loader)
    print(loader.stats())
    return loader.stats(), batches


# %% [markdown]
# ## Ask the graph
#
# The table has a row for each stage. The last line names the one to work on, and what to try.

# %%
runs = {"no workers": measure(make_loader(downloads=0))}

# %% [markdown]
# ## Waiting needs threads
#
# `download` spends its time asleep, so many threads can overlap it. `workers="auto"` would find a
# count by itself. The bottleneck then moves on.

# %%
runs["32 threads download"] = measure(make_loader(downloads=32))

# %% [markdown]
# ## Python needs processes
#
# Threads cannot help `parse`, since only one runs Python at a time. Processes can, given free
# cores. They take functions from a notebook too, and a script needs no `__main__` guard.

# %%
runs["and 2 processes parse"] = measure(make_loader(downloads=32, workers=2, backend="process"))

# %% [markdown]
# ## Compare
#
# Workers change the speed and nothing else. The times leave out the wait for the first batch, in
# which the workers start.

# %%
first, *others = (batches for _, batches in runs.values())
print("same batches:", all(batches == first for batches in others))

figure, axes = plt.subplots(figsize=(7, 1.8), layout="constrained")
bars = axes.barh(list(runs), [stats.items / stats.seconds for stats, _ in runs.values()])
axes.bar_label(bars, [f"  limit: {stats.bottleneck}" for stats, _ in runs.values()])
axes.invert_yaxis()
axes.margins(x=0.4)
axes.set_xlabel("batches a second")
figure.savefig("bottleneck.png")

# %% [markdown]
# In a training loop, stop when `stats.bottleneck` is `None`: the model is then the limit.
# `sn.profile(loader)` tries each stage on several worker counts for you; see `docs/tuning.md`, and
# `docs/stats.md` for the table's columns.
