"""Format 1 has no attributes. In their place it has the datamodule's state_dict from earlier moments of the run."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager

from lightning_preempt._bases import LightningDataModule
from lightning_preempt._io.keys import StateTree


@contextmanager
def rewound(datamodule: LightningDataModule | None, earlier: StateTree | None) -> Iterator[None]:
    if not earlier or datamodule is None:
        yield
        return
    now = copy.deepcopy(datamodule.state_dict())
    datamodule.load_state_dict(copy.deepcopy(earlier))
    yield
    datamodule.load_state_dict(now)
