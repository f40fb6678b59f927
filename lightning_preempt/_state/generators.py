"""Random generators: the global ones, and those that loaders, samplers and datasets hold."""

import array
import random
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

GeneratorStates = dict[str, Any]  # By path. Each is in the form that its library gives.

_LINK = re.compile("sampler|dataset|collat|transform|aug|noise|mix|mask", re.IGNORECASE)
_KINDS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_MAX_DEPTH = 6
_MAX_SIBLINGS = 64


class Generators:
    """The global generators of the CPU, and those found in the attributes of `roots`.

    An integer attribute named `epoch` counts as a generator, since samplers seed themselves from it.
    """

    def __init__(self, **roots: object) -> None:
        self._held = {path: place for name, root in roots.items() for path, place in _find(root, name, 0)}

    def capture(self) -> GeneratorStates:
        """Cheap enough to do for every batch."""
        state = {path: _get(source) for path, source in _globals().items()}
        state.update({path: _get(getattr(owner, name, None)) for path, (owner, name) in self._held.items()})
        return state

    def restore(self, state: GeneratorStates) -> None:
        for path, source in _globals().items():
            _set(source, state[path])
        for path, (owner, name) in self._held.items():
            if isinstance(saved := state.get(path), int):
                vars(owner)[name] = saved
            elif saved is not None:
                _set(getattr(owner, name), saved)


def reseed(key: str) -> None:
    """Seeds the global generators, the accelerator's too."""
    random.seed(key)
    np.random.seed(random.getrandbits(32))
    torch.manual_seed(random.getrandbits(32))


def capture_device(device: torch.device) -> torch.Tensor | None:
    module = getattr(torch, device.type, None)
    return module.get_rng_state(device) if module and hasattr(module, "get_rng_state") else None


def restore_device(device: torch.device, state: torch.Tensor) -> None:
    getattr(torch, device.type).set_rng_state(state, device)


def _globals() -> dict[str, object]:
    return {"torch": torch.default_generator, "numpy": np.random, "python": random}


def _find(owner: object, path: str, depth: int) -> Iterator[tuple[str, tuple[object, str]]]:
    if isinstance(owner, list | tuple):
        for index, item in enumerate(owner[:_MAX_SIBLINGS] if depth <= _MAX_DEPTH else ()):
            yield from _find(item, f"{path}.{index}", depth + 1)
    elif depth <= _MAX_DEPTH and not isinstance(owner, type):
        for name, value in list(getattr(owner, "__dict__", {}).items()):
            is_generator = isinstance(value, _KINDS) and not isinstance(value, random.SystemRandom)
            if is_generator or (name in ("epoch", "_epoch") and type(value) is int):
                yield f"{path}.{name}", (owner, name)
            elif _LINK.search(name):
                yield from _find(value, f"{path}.{name}", depth + 1)


def _get(source: Any) -> object:
    if isinstance(source, torch.Generator):
        return source.get_state().numpy().tobytes()
    if source is random or isinstance(source, random.Random):
        version, words, gauss = source.getstate()
        return version, array.array("I", words).tobytes(), gauss
    if source is np.random or isinstance(source, np.random.RandomState):
        return source.get_state(legacy=False)
    if isinstance(source, np.random.Generator):
        return source.bit_generator.state
    return source if type(source) is int else None


def _set(source: Any, state: Any) -> None:
    if isinstance(source, torch.Generator):
        source.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
    elif source is random or isinstance(source, random.Random):
        source.setstate((state[0], tuple(array.array("I", state[1])), state[2]))
    elif isinstance(source, np.random.Generator):
        source.bit_generator.state = state
    else:
        source.set_state(state)
