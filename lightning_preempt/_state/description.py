"""Hyperparameters, data and weights in a few words each, for telling one training from another."""

import functools
import hashlib
import itertools
import math
import os
import re
import types
from argparse import Namespace
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from enum import Enum
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader

from lightning_preempt._platforms.command import is_of_launch
from lightning_preempt._secrets import is_secret, masked
from lightning_preempt._state.attributes.scope import Scope, searched_attributes, unwrapped
from lightning_preempt._state.code import PYTHON, Code, describe_code, is_scripts, methods_of
from lightning_preempt._state.paths import PathDescription, describe_path, is_other_data, is_path
from lightning_preempt._values.arrays import is_array, sample
from lightning_preempt._values.objects import attributes_of
from lightning_preempt._values.types import Kind, kind_of

# A list is the size and the sum of some numbers, which another processor may round differently. `None` is a value
# that is neither compared nor stored: a secret, or what differs from launch to launch.
Described = str | list[float] | PathDescription | None
Description = dict[str, Described]

_MAX_DATA_VALUES = 200
_DATA_ITEMS = 8  # Of a list of samples.
_MAX_SETTINGS = 64  # In one attribute or variable. More are data.


class Edit(NamedTuple):
    """A difference between two scripts. Without values, it is one of code or of data."""

    name: str
    was: str | None = None
    now: str | None = None

    def __str__(self) -> str:
        return f"{self.name} has changed" if self.was is None else f"{self.name} was {self.was} and is {self.now}"


def describe_values(value: Any, name: str, depth: int = 0) -> Iterator[tuple[str, Described]]:
    if type(value).__module__.startswith("omegaconf"):
        from omegaconf import OmegaConf

        value = OmegaConf.to_container(value, resolve=False)
    if _is_config(value):
        value = getattr(value, "__dict__", {})
    if isinstance(value, np.ndarray | np.generic | torch.Tensor) and np.prod(value.shape) <= 100:
        value = value.tolist()
    if depth > 10:
        return
    if isinstance(value, Mapping):
        for key, each in value.items():
            yield from describe_values(each, f"{name}.{key}" if name else str(key), depth + 1)
    elif isinstance(value, Sequence) and not isinstance(value, str | bytes | range):
        for index, each in enumerate(itertools.islice(value, 1000)):
            # A long list of files tells enough by its first.
            is_read = index < _DATA_ITEMS or not is_path(name, each)
            yield from describe_values(each, f"{name}[{index}]", depth + 1) if is_read else ()
    else:
        yield name, _describe_value(value, name)


def describe_attributes(thing: object, name: str, only: Collection[str] | None = None) -> Description:
    """Its public numbers, texts and functions, and small configs of those."""
    found: Description = {}
    for key, value in attributes_of(thing).items():
        if key[0] != "_" and key != "training" and (only is None or key in only) and _is_setting(value):
            found.update(_describe_setting(value, f"{name}.{key}"))
    return found


def describe_layers(module: torch.nn.Module) -> Description:
    """By class, so that it stays short. Metrics are left out, since they do not change what is trained."""
    layers = {id(layer): layer for layer in map(unwrapped, list(module.modules())[1:])}.values()
    values: dict[str, dict[str, None]] = defaultdict(dict)
    for layer in (each for each in layers if not hasattr(each, "compute") and each is not module):
        kind = type(layer).__name__.removeprefix("FSDP")
        values["the set of layers"][kind] = None
        for key, value in vars(layer).items():
            if (
                key[0] != "_"
                and key != "training"
                and type(value) in (bool, int, float, str)
                and not is_path(key, value)
            ):
                values[f"{kind}.{key}"][str(_describe_value(value, key))] = None
    return {name: ", ".join(list(texts)[:_MAX_SETTINGS]) for name, texts in values.items()}


def describe_constants(code: Code, *, whole_dicts: bool = False) -> Description:
    """The public, plain globals and closures that `code` reads. Of a config, only the fields that it names."""
    found: Description = {}
    for name, value in code.variables.items():
        if name[0] != "_" and _is_setting(value) and not isinstance(value, list | type | types.FunctionType):
            entries = _describe_setting(value, name)
            named = {key: each for key, each in entries.items() if re.sub(r".*\.|\[.*", "", key) in code.words}
            found.update(named or (entries if whole_dicts and type(value) is dict else {}))
    return found


def describe_data(loaders: Mapping[str, Any], scope: Scope, *, by_content: bool) -> Description:
    """Each dataset's length and code, and a sample of what it holds. No sample is loaded."""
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
                description.update(_describe_in_data(path, value))
            elif depth < 5 and len(queue) < _MAX_DATA_VALUES and id(value) not in scope.fence:
                queue += [(f"{path}.{key}", held, depth + 1) for key, held in _members(value, kind, scope)]
                readers = [each for method in ("__getitem__", "__iter__") for each in methods_of(value, method)]
                if any(map(is_scripts, readers)):
                    description[name_of_code(path)] = describe_code(readers, value).digest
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


def name_of_code(owner: str) -> str:
    """It names the Python, so that `differences` finds nothing to compare with under another."""
    return f"the code of {owner} ({PYTHON})"


def differences(before: Mapping[str, Any], now: Mapping[str, Any], *, in_both: bool = False) -> list[Edit]:
    found = []
    for name in [name for name in before if name in now] if in_both else {**before, **now}:
        old = before.get(name, "absent")
        new = now.get(name, "absent")
        if isinstance(old, list) and isinstance(new, list):
            found += [] if is_close(old, new) else [Edit(name)]
        elif isinstance(old, dict) and isinstance(new, dict):
            found += [Edit(f"the data under {name}")] if is_other_data(old, new) else []  # type: ignore[arg-type]
        elif old != new and isinstance(old, str) and isinstance(new, str):
            is_code = name.startswith("the code of ")
            found.append(Edit(name.removesuffix(f" ({PYTHON})")) if is_code else Edit(name, old, new))
    return found


def is_close(before: Sequence[float], now: Sequence[float]) -> bool:
    return all(math.isclose(a, b, abs_tol=1e-5 * before[0]) for a, b in zip(before, now, strict=True))


def length(thing: Any) -> int | None:
    try:
        return len(thing)
    except (TypeError, NotImplementedError):
        return None


def is_number_of_launch(value: object) -> bool:
    """Such as a process ID, an address or the time."""
    return isinstance(value, int | float) and (value == os.getpid() > 1000 or 1e8 < abs(value) < math.inf)


def _describe_value(value: Any, name: str) -> Described:
    if isinstance(value, str) and is_secret(name, value) and not is_path("", value):
        return None
    value = masked(value) if type(value) is str else value
    if is_path(name, value):
        return describe_path(name, value)
    if is_of_launch(name, value):
        return None
    if isinstance(value, str):
        return repr(value) if len(value) < 80 else _digest_of_text(value)
    if value is None or isinstance(value, int | float | Enum):
        return str(value)
    return f"a {getattr(value, '__name__', type(value).__name__)}"


def _is_config(value: object) -> bool:
    is_dataclass = hasattr(type(value), "__dataclass_fields__")
    return is_dataclass or isinstance(value, Namespace | types.SimpleNamespace)


def _is_setting(value: Any) -> bool:
    cls = type(value)
    if cls in (dict, list, tuple):
        return len(value) <= _MAX_SETTINGS
    is_code = issubclass(cls, type | types.FunctionType | types.BuiltinFunctionType | functools.partial)
    return is_code or kind_of(value) is Kind.ATOM or _is_config(value) or cls.__module__.startswith("omegaconf")


def _describe_setting(value: object, name: str) -> Description:
    """Unlike a hyperparameter, it may be a note that the script makes of its launch."""
    return {name: None} if is_number_of_launch(value) else dict(describe_values(value, name))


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


def _describe_in_data(path: str, value: Any) -> Description:
    """Leaves out what differs from launch to launch, and shows no sample."""
    is_sample = any(part.isdigit() for part in path.split(".")[2:])
    if isinstance(value, str) and is_sample:
        name = os.path.basename(value)
        return {path: _digest_of_text(name)} if name else {}
    if is_path(path, value) and not is_sample:
        return {path: describe_path(path, value)}
    is_compared = is_sample or not (value == os.getpid() or is_number_of_launch(value) or is_of_launch(path, value))
    return {path: f"{value:.4g}"} if isinstance(value, int | float) and is_compared else {}


def _digest_of_text(text: str) -> str:
    return f"text {hashlib.sha256(ascii(text).encode()).hexdigest()[:8]}"
