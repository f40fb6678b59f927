"""A datamodule's state as it was earlier in the run, for repeating something that read it then."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager

from torch.utils.data import DataLoader

from lightning_preempt._bases import LightningDataModule
from lightning_preempt._io.keys import StateTree


class DataModuleState:
    """Copies the state of a datamodule, if there is one, and sets it back for a while."""

    def __init__(self, datamodule: LightningDataModule | None) -> None:
        self._datamodule = datamodule

    def capture(self) -> StateTree | None:
        datamodule = self._datamodule
        if datamodule is None:
            return None
        if any(isinstance(held, DataLoader) and hasattr(held, "state_dict") for held in vars(datamodule).values()):
            return None  # Asking such a loader for its state starts a pass.
        try:
            return copy.deepcopy(datamodule.state_dict()) or None
        except Exception:
            return None  # Lightning never asks this early, so `state_dict` may not be ready for it.

    @contextmanager
    def rewound(self, earlier: StateTree | None) -> Iterator[None]:
        if not (earlier and self._datamodule is not None and (now := self.capture())):
            yield
            return
        self._datamodule.load_state_dict(copy.deepcopy(earlier))
        yield
        self._datamodule.load_state_dict(now)
