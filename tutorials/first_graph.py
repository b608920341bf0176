# %% [markdown]
# # A first graph
#
# A loader is a chain of nodes: a source, then operations. Run this file with Python, or open it as
# a notebook.

# %%
import json

import matplotlib.pyplot as plt

import spdl_nodes as sn

# %% [markdown]
# ## Chain operations
#
# Any list, dataset or generator function is a source. Each method returns a new node, and nothing
# runs until you iterate. `workers=2` runs the function on two threads and keeps the order.


# %%
def square(number):
    return number * number


squares = sn.source(range(10)).map(square, workers=2).batch(4)
print("squares:", list(squares))

# %% [markdown]
# A batch is a list until `.collate()` makes tensors of it. `.prefetch()` prepares batches while
# your loop computes. Printing a graph draws it; so does ending a notebook's cell with its name.

# %%
loader = squares.collate().prefetch(2)
print(loader)
print("first batch:", next(iter(loader)))

# %% [markdown]
# ## Each loop is an epoch
#
# The order depends on the seed and the epoch, and on nothing else.

# %%
shuffled = sn.source(range(16)).shuffle(seed=0)
orders = {f"epoch {epoch}": list(shuffled) for epoch in range(3)}

shuffled.set_epoch(0)
orders["epoch 0 again"] = list(shuffled)

figure, axes = plt.subplots(figsize=(7, 1.8), layout="constrained")
axes.imshow(list(orders.values()), cmap="Blues", vmax=26, aspect="auto")
for row, order in enumerate(orders.values()):
    for column, item in enumerate(order):
        axes.text(column, row, item, ha="center", va="center")
axes.set(xticks=[], yticks=range(len(orders)), yticklabels=list(orders))
figure.savefig("first_graph.png")

# %% [markdown]
# ## Stop and resume
#
# The state is a few hundred bytes. It counts the items that you have received, not those that were
# prefetched, and a new graph that loads it gives the rest.


# %%
def make_loader():
    return sn.source(range(10)).shuffle(seed=0).map(square, workers=2).prefetch(4)


with make_loader() as loader:  # Leaving the block stops its threads. So does dropping the graph.
    items = iter(loader)
    before = [next(items) for _ in range(3)]
    saved = json.dumps(loader.state_dict())

with make_loader() as loader:
    loader.load_state_dict(json.loads(saved))
    after = list(loader)

print("before the stop:", before)
print("after it:", after)

# %% [markdown]
# ## Bad items
#
# An error reaches your loop in its turn, with a note that names the stage and the item. To go on
# without such items, say so, and set a limit.

# %%
texts = sn.source(["1", "2", "three", "4"])
try:
    list(texts.map(int))
except ValueError as error:
    print(error, *error.__notes__, sep="\n")

numbers = texts.map(int, on_error="skip", max_failures=1)
print("kept:", list(numbers))
print("skipped:", *(failure.item for failure in numbers.failures()))

# %% [markdown]
# Next: `images.py`. `docs/nodes.md` lists every operation.
