"""Applying a function to every tensor in nested dataclasses, tuples, lists and dicts."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import is_dataclass
from typing import Any

import torch
from torch import Tensor


def map_leaves[T](value: T, function: Callable[[Any], Any]) -> T:
    """A copy of the structure in which `function` has been applied to every value that is not a container."""
    result: Any
    if isinstance(value, Tensor):
        result = function(value)
    elif type(value) in (tuple, list):
        result = type(value)([map_leaves(item, function) for item in value])  # type: ignore[attr-defined, call-arg]
    elif isinstance(value, dict):
        result = {key: map_leaves(item, function) for key, item in value.items()}
    elif is_dataclass(value):
        result = copy.copy(value)
        vars(result).update(map_leaves(vars(value), function))
    else:
        result = function(value)
    return result  # type: ignore[no-any-return]


def map_tensors[T](value: T, function: Callable[[Tensor], Any]) -> T:
    return map_leaves(value, lambda leaf: function(leaf) if isinstance(leaf, Tensor) else leaf)


def concatenate_tensors[T](values: Sequence[T]) -> T:
    """Structures of one layout as one structure, whose tensors are joined along their first axes."""
    columns: list[list[Tensor]] = [[] for _ in values]
    for value, column in zip(values, columns, strict=True):
        map_tensors(value, column.append)
    joined = map(torch.cat, zip(*columns, strict=True))
    return map_tensors(values[0], lambda _: next(joined))


def repeat_images[T](value: T, count: int) -> T:
    """The structure with each row of its tensors [B, ...] repeated in place: [B * count, ...]."""
    return map_tensors(value, lambda x: x.repeat_interleave(count, dim=0))


def move_tensors[T](value: T, device: Any) -> T:
    """The structure with its tensors on `device`. A copy from the host does not wait for the device."""
    return map_tensors(value, lambda x: x.to(device, non_blocking=x.is_cpu))
