# %% [markdown]
# # Images and augmentation
#
# From a folder of JPEGs to augmented batches, with masks and boxes that follow their images.

# %%
import tempfile
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from PIL import Image
from skimage import data

import spdl_nodes as sn
from spdl_nodes import vision as V

# %% [markdown]
# ## A folder to read
#
# `image_folder` takes one sub-folder a class. These photographs come with scikit-image: the
# astronaut is NASA's and the rocket SpaceX's (public domain), the cat is by Stefan van der Walt and
# the coffee by Rachel Michetti (CC0).

# %%
scratch = tempfile.TemporaryDirectory()
for name in "astronaut", "cat", "coffee", "rocket":
    folder = Path(scratch.name, name)
    folder.mkdir()
    Image.fromarray(getattr(data, name)()).save(folder / "0.jpg", quality=90)

photos = sn.image_folder(scratch.name)
print("classes:", photos.classes)
print("a sample:", next(iter(photos)))

# %% [markdown]
# ## Batches
#
# A sample holds a file's name and no pixels, so shuffling and batching cost nothing. `.fields` then
# turns each list of samples into a dict of tensors. It reads, decodes, crops and flips each image
# in one native call, and decodes only the part that the crop keeps.

# %%
train = (
    photos.shuffle(seed=0)
    .batch(4)
    .fields(image=[V.RandomResizedCrop(96), V.RandomHorizontalFlip()], workers=2)
    .prefetch(2)
)
with train:
    batch = next(iter(train))
print("batch:", batch["image"].dtype, tuple(batch["image"].shape), batch["label"].tolist())

# %% [markdown]
# ## Recipes
#
# The operations have torchvision's names and arguments. For training, end the list with
# `V.Normalize(mean, std)`, which gives floats. `V.PerSample(fn)` adds any function of your own.

# %%
crop = V.RandomResizedCrop(96, scale=(0.3, 1))
recipes = {
    "validation": [V.Resize(110), V.CenterCrop(96)],
    "crop, flip": [crop, V.RandomHorizontalFlip()],
    "RandAugment": [crop, V.RandAugment(magnitude=15), V.RandomErasing(p=0.5)],
    "MixUp": [V.Resize(96), V.CenterCrop(96), V.MixUp(alpha=8, num_classes=4)],
}
twice = photos.repeat(2).batch(8)  # Each pass makes its own draws.
batches = {name: next(twice.fields(image=steps)) for name, steps in recipes.items()}

rows = [np.hstack(batch["image"].permute(0, 2, 3, 1).numpy()) for batch in batches.values()]
figure, axes = plt.subplots(figsize=(7.4, 3.8))
axes.imshow(np.vstack(rows))
axes.set(xticks=[], yticks=48 + 96 * np.arange(len(rows)), yticklabels=list(batches))
figure.savefig("images.png", bbox_inches="tight")
print("a mixed label:", batches["MixUp"]["label"][1])

# %% [markdown]
# ## Masks and boxes
#
# They go through the same random geometry as their image. Here both mark the astronaut's face.

# %%
left, top, right, bottom = 170, 60, 280, 185
mask = np.zeros((512, 512), np.uint8)
mask[top:bottom, left:right] = 1
sample = {"image": data.astronaut(), "mask": mask, "boxes": [[left, top, right, bottom]]}

marked = next(
    sn.source([sample] * 5)
    .batch(5)
    .fields(
        image=[V.RandomResizedCrop(128, scale=(0.5, 1)), V.RandomHorizontalFlip()],
        mask=[V.Mask(like="image")],
        boxes=[V.Boxes(like="image")],
    )
)

figure, columns = plt.subplots(1, 5, figsize=(7, 1.5), layout="constrained")
for index, axes in enumerate(columns):
    axes.imshow(marked["image"][index].permute(1, 2, 0).numpy())
    axes.imshow(np.ma.masked_equal(marked["mask"][index].numpy(), 0), cmap="cool", alpha=0.4)
    x0, y0, x1, y1 = marked["boxes"][index][0].tolist()
    axes.add_patch(plt.Rectangle((x0, y0), x1 - x0, y1 - y0, fill=False, color="yellow"))
    axes.set_axis_off()
figure.savefig("images_masks.png")

# %%
scratch.cleanup()

# %% [markdown]
# Next: `resume.py`. `docs/images.md` and `docs/augmentation.md` list every operation.
