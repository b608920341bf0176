# %% [markdown]
# # A node of your own
#
# A function of one item is a `.map`. Write a node when you must remember something from one item
# to the next. This one lays clips end to end, and gives each the time at which it starts.

# %%
import matplotlib.pyplot as plt

import spdl_nodes as sn


def make_clip(number, rng):
    return {"seconds": int(rng.integers(1, 10))}


clips = sn.source(range(40)).random_map(make_clip, seed=0)

# %% [markdown]
# ## A first attempt
#
# `reset` starts an epoch, `next` gives an item, and `get_state` says what to save. The position of
# `self.input` is saved for you, and its `StopIteration` ends the epoch.


# %%
class Forgetful(sn.Node):
    def __init__(self, source, gap):
        super().__init__(source)
        self.gap = gap

    def reset(self, initial_state=None):
        self.clock = 0

    def next(self):
        clip = {**next(self.input), "start": self.clock}  # A copy: never change an item in place.
        self.clock += clip["seconds"] + self.gap
        return clip

    def get_state(self):
        return {}


print("clips:", list(clips.apply(Forgetful, gap=1).take(3)))

# %% [markdown]
# It looks right until a job is resumed. `check_node` finds that out now: it resumes a small graph
# at every position of two epochs, runs it on other workers and in processes, and looks for leaks.

# %%
try:
    sn.testing.check_node(clips.take(8).apply(Forgetful, gap=1))
except AssertionError as error:
    print("Forgetful fails:", error)

# %% [markdown]
# ## The fix
#
# Save the clock, and take it back in `reset`.


# %%
class Timeline(Forgetful):
    def reset(self, initial_state=None):
        self.clock = initial_state["clock"] if initial_state else 0

    def get_state(self):
        return {"clock": self.clock}


epochs = sn.testing.check_node(clips.take(8).apply(Timeline, gap=1))
print("Timeline passes:", len(epochs), "epochs of", len(epochs[0]))

# %% [markdown]
# ## The difference
#
# Here each version is stopped after 25 clips, and resumed in a new graph. A quick node is saved
# only every few items and replays the rest, so the forgetful one may not fall all the way to zero.


# %%
def starts_with_a_stop(kind):
    first, second = clips.apply(kind, gap=1), clips.apply(kind, gap=1)
    before = [next(first) for _ in range(25)]
    second.load_state_dict(first.state_dict())
    return [clip["start"] for clip in before + list(second)]


starts = {kind.__name__: starts_with_a_stop(kind) for kind in (Forgetful, Timeline)}

figure, axes = plt.subplots(figsize=(7, 2.2), layout="constrained")
for name, times in starts.items():
    axes.plot(times, ".-", label=name)
axes.axvline(24.5, color="black", linestyle=":", label="resumed")
axes.set(xlabel="clip", ylabel="start, in seconds")
axes.legend(frameon=False)
figure.savefig("custom_node.png")

# %% [markdown]
# Next: `bottleneck.py`. A node with no `get_state` is also correct: it resumes by running its epoch
# so far again. See `docs/nodes.md`, and `docs/fields.md` for operations on images and batches.
