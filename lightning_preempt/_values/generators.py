"""Random generators: how to get and set the state of each kind, and the global ones."""

import array
import os
import random
from typing import Any

import numpy as np
import torch

# The global generators by name, each in the form that its library gives, and under "attributes" a `SavedAttributes`.
GeneratorStates = dict[str, Any]

CLASSES = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_GLOBALS = {"torch": torch.default_generator, "numpy": np.random, "python": random}
_BIT_GENERATORS = (np.random.MT19937, np.random.PCG64, np.random.PCG64DXSM, np.random.Philox, np.random.SFC64)


def capture_globals() -> GeneratorStates:
    return {name: get_state(generator) for name, generator in _GLOBALS.items()}


def restore_globals(state: GeneratorStates) -> None:
    for name, generator in _GLOBALS.items():
        set_state(generator, state[name])


def describe(generator: Any) -> str:
    """Generators with the same description take each other's states."""
    if isinstance(generator, torch.Generator):
        return f"torch {generator.device.type}"
    if isinstance(generator, np.random.Generator):
        return type(generator.bit_generator).__name__
    return "Random" if isinstance(generator, random.Random) else "RandomState"


def make(description: str) -> object:
    if description.startswith("torch "):
        return torch.Generator(description.removeprefix("torch "))
    numpys = (np.random.Generator(kind()) for kind in _BIT_GENERATORS)
    return next(
        (each for each in (random.Random(), np.random.RandomState(), *numpys) if describe(each) == description), None
    )


def reseed(key: str) -> None:
    """Seeds the global generators, the accelerator's too."""
    random.seed(key)
    np.random.seed(random.getrandbits(32))
    torch.manual_seed(random.getrandbits(32))


def capture_device(device: torch.device) -> torch.Tensor | None:
    module = getattr(torch, device.type, None)
    return module.get_rng_state(device) if module and hasattr(module, "get_rng_state") else None


def restore_device(device: torch.device, state: torch.Tensor) -> None:
    """Only if it has moved. Setting it, even to what it is, makes cuDNN seed its RNN dropout anew."""
    if (now := capture_device(device)) is not None and not now.equal(state):
        getattr(torch, device.type).set_rng_state(state, device)


def get_state(source: Any) -> object:
    if isinstance(source, torch.Generator):
        return source.get_state().numpy().tobytes()
    if source is random or isinstance(source, random.Random):
        version, words, gauss = source.getstate()
        return version, array.array("I", words).tobytes(), gauss
    if source is np.random or isinstance(source, np.random.RandomState):
        return source.get_state(legacy=False)
    if isinstance(source, np.random.Generator):
        spawned = getattr(_seeds_of(source), "n_children_spawned", 0)
        return {**source.bit_generator.state, **({"spawned": spawned} if spawned else {})}
    return None


def set_state(source: Any, state: Any) -> None:
    if isinstance(source, torch.Generator):
        source.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
    elif source is random or isinstance(source, random.Random):
        source.setstate((state[0], tuple(array.array("I", state[1])), state[2]))
    elif isinstance(source, np.random.Generator):
        source.bit_generator.state = state
        if "spawned" in state and (seeds := _seeds_of(source)):
            seeds.spawn(max(0, state["spawned"] - seeds.n_children_spawned))  # The count cannot be set.
    else:
        source.set_state(state)


def _seeds_of(generator: np.random.Generator) -> Any:
    """What its `spawn` draws on, from NumPy 1.25."""
    return getattr(generator.bit_generator, "seed_seq", None)


def is_seeded() -> bool:
    """Torch seeds itself with 64 random bits, and people choose small ones. Ask before a restore changes the seed."""
    return "PL_GLOBAL_SEED" in os.environ or torch.initial_seed() < 1 << 32
