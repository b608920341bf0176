"""A thread's own copy of a dataset: what a fork would give it, without copying the data."""

import copy
import random
from collections import OrderedDict, defaultdict, deque
from contextlib import suppress
from dataclasses import replace
from functools import cache
from types import MethodType
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset, IterDataPipe, MapDataPipe

from spdl_nodes.dataloader.fetch import Recipe
from spdl_nodes.dataloader.stateful import is_stateful

_CONTAINERS = (dict, list, tuple, set, deque, defaultdict, OrderedDict)
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
_SMALL = 1024


def for_one_thread(recipe: Recipe) -> Recipe:
    """Threads share a dataset, unless it is one that each worker is expected to change."""
    dataset = recipe.dataset
    if isinstance(dataset, IterDataPipe | MapDataPipe):
        return replace(recipe, dataset=copy.deepcopy(dataset))
    if not (recipe.iterable or recipe.worker_init_fn or is_stateful(dataset)):
        return recipe
    twins: dict[int, Any] = {}
    dataset = _twin(dataset, twins)
    collate_fn, init = (
        _rebound(each, twins) for each in (recipe.collate_fn, recipe.worker_init_fn)
    )
    return replace(recipe, dataset=dataset, collate_fn=collate_fn, worker_init_fn=init)


def _twin(dataset: Any, twins: dict[int, Any]) -> Any:
    """Return an object with the same attributes, and twins of the datasets among them."""
    if id(dataset) not in twins:
        twins[id(dataset)] = dataset
        with suppress(TypeError):  # It keeps its data elsewhere than in attributes, as a list does.
            attributes = vars(dataset)
            twin: Any = object.__new__(_without_finaliser(type(dataset)))
            if not any(vars(kind).get("__slots__") for kind in type(dataset).__mro__):
                twins[id(dataset)] = twin
                vars(twin).update({name: _member(each, twins) for name, each in attributes.items()})
    return twins[id(dataset)]


def _member(value: Any, twins: dict[int, Any], depth: int = 2) -> Any:
    """A dataset may keep its place in a small container, or in a generator."""
    if isinstance(value, Dataset):
        return _twin(value, twins)
    if id(value) in twins:
        return twins[id(value)]
    if type(value) in _GENERATORS:
        return twins.setdefault(id(value), copy.deepcopy(value))
    if type(value) in _CONTAINERS and depth and (len(value) <= _SMALL or _holds_datasets(value)):
        return twins.setdefault(id(value), _container(value, twins, depth - 1))
    return _rebound(value, twins)


def _holds_datasets(value: Any) -> bool:
    return type(value) in (list, tuple) and isinstance(value[0], Dataset)


def _container(value: Any, twins: dict[int, Any], depth: int) -> Any:
    if type(value) in (list, tuple):
        return type(value)(_member(each, twins, depth) for each in value)
    own = copy.copy(value)
    if isinstance(own, dict):
        own.update({key: _member(each, twins, depth) for key, each in value.items()})
    return own


def _rebound(value: Any, twins: dict[int, Any]) -> Any:
    if isinstance(value, MethodType) and id(value.__self__) in twins:
        return MethodType(value.__func__, twins[id(value.__self__)])
    return value


def _without_finaliser(kind: type) -> type:
    """A twin that is dropped must not close the files that the original still has."""
    return _quiet_subclass(kind) if hasattr(kind, "__del__") else kind


@cache
def _quiet_subclass(kind: type) -> type:
    return type(kind.__name__, (kind,), {"__del__": lambda self: None})
