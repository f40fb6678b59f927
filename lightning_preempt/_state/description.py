"""Hyperparameters, data and weights in a few words each, for telling one training from another."""

import hashlib
import math
import os
import re
from argparse import Namespace
from collections.abc import Iterator, Mapping, Sequence
from enum import Enum
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from lightning_preempt._log import SECRET_NAME
from lightning_preempt._state.attributes.scope import Scope, searched_attributes
from lightning_preempt._values.arrays import is_array, sample
from lightning_preempt._values.types import Kind, kind_of

# A list is the size and the sum of some numbers. Another processor may round those differently.
Description = dict[str, str | list[float]]

_PATH_NAME = re.compile(r"(^|[_.])(dir|path|root|folder|file|url|uri)s?$|(dir|path)$", re.IGNORECASE)
PATH_VALUE = re.compile(r"(\.{0,2}/|~|[A-Za-z]:\\|\w+://)")
_MAX_DATA_VALUES = 200
_DATA_ITEMS = 8  # Of a list of samples.


def describe_values(value: Any, name: str, depth: int = 0) -> Iterator[tuple[str, str]]:
    """Hyperparameters as text, without paths, which change with the mount, and without secrets."""
    if type(value).__module__.startswith("omegaconf"):
        from omegaconf import OmegaConf

        value = OmegaConf.to_container(value, resolve=False)
    if isinstance(value, Namespace) or (hasattr(value, "__dataclass_fields__") and not isinstance(value, type)):
        value = getattr(value, "__dict__", {})
    if isinstance(value, np.ndarray | np.generic | torch.Tensor) and np.prod(value.shape) <= 100:
        value = value.tolist()
    if depth > 10 or isinstance(value, os.PathLike):
        return
    if isinstance(value, Mapping):
        for key, each in value.items():
            yield from describe_values(each, f"{name}.{key}" if name else str(key), depth + 1)
    elif isinstance(value, str):
        if SECRET_NAME.search(name):
            return
        if not (_PATH_NAME.search(name) or PATH_VALUE.match(value)):
            yield (
                name,
                repr(value) if len(value) < 80 else f"text {hashlib.sha256(ascii(value).encode()).hexdigest()[:8]}",
            )
    elif isinstance(value, Sequence) and not isinstance(value, bytes | range):
        for index, each in enumerate(value[:1000]):
            yield from describe_values(each, f"{name}[{index}]", depth + 1)
    elif value is None or isinstance(value, int | float | Enum):
        yield name, str(value)
    else:
        yield name, f"a {getattr(value, '__name__', type(value).__name__)}"


def describe_data(loaders: Mapping[str, Any], scope: Scope, *, by_content: bool) -> Description:
    """Each dataset's length, and a sample of what it holds. No sample is loaded."""
    description: Description = {}
    for name, loader in loaders.items():
        dataset, name = (loader.dataset, f"{name}.dataset") if isinstance(loader, DataLoader) else (loader, name)
        if (size := length(dataset)) is not None and not scope.is_excluded(name.split(".")):
            description[f"the length of {name}"] = str(size)
        queue = [(name, dataset, 0)] if by_content else []
        for path, value, depth in queue:  # It grows, so the nearest values come first.
            kind = kind_of(value)
            if scope.is_excluded(path.split(".")):
                continue
            if is_array(value):
                description[path] = describe_numbers([value])
            elif kind is Kind.ATOM:
                description.update(_describe_setting(path, value))
            elif depth < 5 and len(queue) < _MAX_DATA_VALUES and id(value) not in scope.fence:
                queue += [(f"{path}.{key}", held, depth + 1) for key, held in _members(value, kind, scope)]
    return description


def describe_numbers(arrays: Sequence[Any]) -> list[float]:
    size = 0.0
    total = 0.0
    for array in arrays:
        values = sample(array)
        values = values.detach().cpu() if isinstance(values, torch.Tensor) else values
        if isinstance(values, torch.Tensor) or values.dtype.kind in "biuf":
            flat = np.asarray(values.real.tolist() if isinstance(values, torch.Tensor) else values, np.float64).ravel()
            flat = np.nan_to_num(flat, posinf=0, neginf=0) * np.cos(np.arange(len(flat)))  # So that the order counts.
            size = size + float(np.linalg.norm(flat))
            total = total + float(flat.sum())
    return [size, total]


def differences(before: Mapping[str, Any], now: Mapping[str, Any], *, in_both: bool = False) -> list[str]:
    found = []
    for name in [name for name in before if name in now] if in_both else {**before, **now}:
        old = before.get(name, "absent")
        new = now.get(name, "absent")
        if isinstance(old, list) and isinstance(new, list):
            found += [] if is_close(old, new) else [f"{name} holds other values"]
        elif old != new and isinstance(old, str) and isinstance(new, str):
            found.append(f"{name} was {old} and is {new}")
    return found


def is_close(before: Sequence[float], now: Sequence[float]) -> bool:
    return all(math.isclose(a, b, abs_tol=1e-5 * before[0]) for a, b in zip(before, now, strict=True))


def length(thing: Any) -> int | None:
    try:
        return len(thing)
    except (TypeError, NotImplementedError):
        return None


def _members(value: Any, kind: Kind, scope: Scope) -> list[tuple[object, object]]:
    if kind is Kind.OBJECT and not isinstance(value, torch.nn.Module):
        attributes = searched_attributes(value, scope.ignored).items()
        # A private number or text is more often a process ID or a handle than a setting.
        return [(key, held) for key, held in attributes if kind_of(held) is not Kind.ATOM or str(key)[0] != "_"]
    if isinstance(value, list | tuple):
        places = np.linspace(0, len(value) - 1, min(len(value), _DATA_ITEMS), dtype=np.int64).tolist()
        return [(index, value[index]) for index in places]
    is_small = kind is Kind.MAPPING and len(value) <= scope.bounds.width
    return [(key, held) for key, held in dict.items(value) if type(key) in (str, int)] if is_small else []


def _describe_setting(path: str, value: object) -> dict[str, str]:
    """Leaves out what differs from launch to launch, and shows no sample."""
    is_sample = any(part.isdigit() for part in path.split(".")[2:])
    if isinstance(value, str):
        text = os.path.basename(value) if is_sample else ""  # Other text may be a host's or a scratch folder's name.
        return {path: f"text {hashlib.sha256(ascii(text).encode()).hexdigest()[:8]}"} if text else {}
    is_of_launch = isinstance(value, int | float) and not is_sample and (value == os.getpid() or abs(value) > 1e8)
    return {path: f"{value:.4g}"} if isinstance(value, int | float) and not is_of_launch else {}
