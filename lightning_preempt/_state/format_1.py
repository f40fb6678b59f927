"""Format 1 has no attributes. It has generators by their paths, and the datamodule's state from earlier moments."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from lightning_preempt._io.keys import StateTree
from lightning_preempt._values.generators import GeneratorStates, get_state, set_state


def restore_generators(roots: Mapping[str, object], state: GeneratorStates) -> None:
    """There is a key such as "loader.sampler.generator" for each generator, and for each integer named `epoch`."""
    for path, saved in state.items():
        root, *names = path.split(".")
        owner = None
        found = roots.get(root)
        for name in names:
            owner = found
            items = dict(zip(map(str, range(64)), owner, strict=False)) if isinstance(owner, list | tuple) else None
            found = (items or getattr(owner, "__dict__", {})).get(name)
        if type(saved) is int and type(found) is int:
            vars(owner)[names[-1]] = saved
        elif saved is not None and get_state(found) is not None:
            set_state(found, saved)


@contextmanager
def datamodule_rewound(datamodule: Any, earlier: StateTree | None) -> Iterator[None]:
    if not earlier or datamodule is None:
        yield
        return
    now = copy.deepcopy(datamodule.state_dict())
    datamodule.load_state_dict(copy.deepcopy(earlier))
    yield
    datamodule.load_state_dict(now)
