"""Loads the samples and batches of a stock `ImageFolder` through its fused transform."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from numpy.typing import NDArray
from torch.utils.data import default_collate
from torch.utils.data._utils.collate import default_collate_fn_map

from spdl_nodes.engine import outbox
from spdl_nodes.vision._stock.checks import NotStock, is_own, unwrap_folder
from spdl_nodes.vision._stock.geometry import Draws
from spdl_nodes.vision._stock.plan import Plan
from spdl_nodes.vision._stock.transforms import FusedTransform, Levels, erase, take_apart


class _Stack:
    """A batch's images, each rendered straight into its row."""

    def __init__(self, count: int, levels: Levels) -> None:
        self._count, self._levels = count, levels
        self.array: NDArray[Any] | None = None

    def render(self, plan: Plan, row: int) -> bool:
        """Return False if the image's size is not that of those before it."""
        shape = (self._count, 3, plan.height, plan.width)
        if self.array is None:
            self.array = outbox.empty(shape, self._levels.table.dtype)
        if self.array.shape != shape:
            return False
        plan.render(self.array[row], self._levels.table, planar=True)
        if plan.erasures:
            erase(self._levels.as_tensor(self.array[row]), plan)
        return True


_IN_STACK = object()


class _Folder(NamedTuple):
    """A dataset as it is during one fetch."""

    #: The outermost first.
    subsets: list[Any]
    folder: Any
    transform: FusedTransform
    draws: Draws

    def load(self, index: Any, stack: _Stack | None = None, row: int = 0) -> tuple[Any, Any]:
        """Return the sample, with `_IN_STACK` for an image that has been written there."""
        folder, position, path = self.folder, index, None
        try:
            for subset in self.subsets:
                position = subset.indices[position]
            path, target = folder.samples[position]
            plan = Plan(path, folder.loader)
            remainder = self.transform.draw(plan, self.draws)
            if stack and remainder is None and stack.render(plan, row):
                image = _IN_STACK
            else:
                image = self.transform.finish(plan, remainder)
            if folder.target_transform is not None:
                target = folder.target_transform(target)
        except Exception as error:
            file = "" if path is None else f", the file {str(path)!r}"
            error.add_note(f"While loading index {index}{file}")
            raise
        return image, target


class Fetcher:
    """Thread-safe. It looks at the dataset again for every fetch, as torch in effect does."""

    def __init__(self, dataset: Any, collate_fn: Callable[[Any], Any]) -> None:
        self._dataset, self._collate_fn = dataset, collate_fn
        self._latest: tuple[list[Any], FusedTransform] | None = None

    def _look(self) -> _Folder:
        subsets, folder = unwrap_folder(self._dataset)
        if folder.transform is None:
            raise NotStock("the dataset has no transform")
        operations, state = take_apart(folder.transform)
        latest = self._latest
        if latest is None or latest[0] != state:
            latest = self._latest = state, FusedTransform(operations)
        transform = latest[1]
        if not transform.fused_count:
            raise NotStock(transform.describe())
        return _Folder(subsets, folder, transform, Draws())

    def describe(self) -> str:
        return self._look().transform.describe()

    def sample(self, index: Any) -> Any:
        try:
            folder = self._look()
        except NotStock:
            folder = None
        return folder.load(index) if folder else self._dataset[index]

    def single(self, index: Any) -> Any:
        return self._collate_fn(self.sample(index))

    def batch(self, indices: Iterable[Any]) -> Any:
        try:
            folder = self._look()
        except NotStock:
            folder = None
        if folder is None:
            get_items = getattr(self._dataset, "__getitems__", None)
            samples = get_items(indices) if get_items else [self._dataset[i] for i in indices]
            return self._collate_fn(samples)

        levels = folder.transform.levels
        if levels is None or folder.transform.rest or not self._only_stacks(levels):
            return self._collate_fn([folder.load(index) for index in indices])

        indices = list(indices)
        stack = _Stack(len(indices), levels)
        samples = [folder.load(index, stack, row) for row, index in enumerate(indices)]
        if stack.array is None:
            return self._collate_fn(samples)
        images = levels.as_tensor(stack.array)
        if all(image is _IN_STACK for image, _ in samples):
            return [images, self._collate_fn([target for _, target in samples])]
        return self._collate_fn(
            [
                (images[row] if image is _IN_STACK else image, target)
                for row, (image, target) in enumerate(samples)
            ]
        )

    def _only_stacks(self, levels: Levels) -> bool:
        """Tell whether collating the images would just stack them into a plain tensor."""
        if self._collate_fn is not default_collate:
            return False
        for kind, function in default_collate_fn_map.items():
            applies = issubclass(tuple, kind) or issubclass(levels.kind, kind)
            if applies and not is_own(function, "torch", "spdl_nodes"):
                return False
        if levels.kind is torch.Tensor:
            return True
        # tv_tensors.set_return_type can make a stack of images an image.
        return type(torch.stack([torch.empty(0).as_subclass(levels.kind)])) is torch.Tensor
