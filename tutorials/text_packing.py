# %% [markdown]
# # Text: padding, bucketing and packing
#
# Documents differ in length, and a batch is a rectangle. Here are three ways to fill it.

# %%
import json
import random
import tempfile
from pathlib import Path

import matplotlib.pyplot as plt
import torch

import spdl_nodes as sn

# %% [markdown]
# ## Files to read
#
# Four shards of JSON lines, with many short documents and a few long ones.

# %%
scratch = tempfile.TemporaryDirectory()
rng = random.Random(0)
words = ["a", "graph", "of", "nodes", "loads", "the", "data"]
for shard in range(4):
    with Path(scratch.name, f"part-{shard}.jsonl").open("w") as file:
        for _ in range(100):
            count = min(2 + int(rng.expovariate(1 / 10)), 40)
            print(json.dumps({"text": " ".join(rng.choices(words, k=count))}), file=file)

# %% [markdown]
# Local files are indexed, so the length is known and `.shuffle()` draws from all of them without
# loading any. The tokenizer `"bytes"` needs no download; a hub name or a `tokenizer.json` goes in
# the same place.

# %%
tokenizer = sn.text.Tokenizer("bytes")
documents = sn.read_jsonl(f"{scratch.name}/part-*.jsonl").shuffle(seed=0).tokenize(tokenizer)
print("documents:", len(documents))

# %% [markdown]
# ## Three graphs from one
#
# - `.batch` takes documents as they come, and pads to the longest.
# - `.bucket` groups those of similar length, up to a budget of tokens. Use it for fine-tuning.
# - `.pack` joins them into rows of one length, with an end token after each. Use it for
#   pre-training. `mode="fit"` would keep each document whole.

# %%
pad = sn.text.Pad(tokenizer.pad_id)
loaders = {
    "batch": documents.batch(16).collate(pad),
    "bucket": documents.bucket("tokens", max_tokens=1024).collate(pad),
    "pack": documents.pack(128, eos=tokenizer.eos_id, pad=tokenizer.pad_id).batch(8).collate(),
}
epochs = {name: list(loader) for name, loader in loaders.items()}

padding = {}
for name, batches in epochs.items():
    tokens = torch.cat([batch["tokens"].flatten() for batch in batches])
    padding[name] = (tokens == tokenizer.pad_id).float().mean().item()
    print(f"{name}: {len(batches)} steps, {padding[name]:.0%} padding")

# %%
figure, columns = plt.subplots(1, 3, figsize=(7, 2.2), layout="constrained")
for axes, (name, batches) in zip(columns, epochs.items(), strict=True):
    batch = batches[0]
    rows = torch.arange(len(batch["tokens"]))[:, None]
    shades = 2 * rows + batch.get("document_ids", rows)
    shades = torch.where(batch["tokens"] == tokenizer.pad_id, torch.nan, shades % 7).numpy()
    axes.imshow(shades, cmap="Set2", vmin=0, vmax=7, aspect="auto", interpolation="nearest")
    axes.set_title(f"{name}: {padding[name]:.0%} padding", size=10)
    axes.set(xlabel="tokens", yticks=[])
figure.savefig("text_packing.png")

# %% [markdown]
# ## What a packed row holds
#
# `positions` starts again at each document, and `document_ids` tells them apart, so attention and
# the loss can stay within one.

# %%
row = next(sn.source(["to", "be", "or"]).tokenize(tokenizer).pack(8, eos=tokenizer.eos_id))
for field, values in row.items():
    print(f"{field}: {values.tolist()}")

# %%
scratch.cleanup()

# %% [markdown]
# Next: `custom_node.py`. All three graphs resume exactly; `docs/text.md` also covers mixing corpora
# and several ranks.
