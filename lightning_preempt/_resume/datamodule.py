"""A datamodule's state as it was earlier in the run, for repeating something that read it then."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch.utils.data import DataLoader


class DataModuleState:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer

    def capture(self) -> dict[str, Any] | None:
        datamodule = self._trainer.datamodule
        if datamodule is None:
            return None
        if any(isinstance(held, DataLoader) and hasattr(held, "state_dict") for held in vars(datamodule).values()):
            return None  # Asking such a loader for its state starts a pass.
        try:
            return copy.deepcopy(datamodule.state_dict()) or None
        except Exception:
            return None  # Lightning never asks this early, so `state_dict` may not be ready for it.

    @contextmanager
    def rewound(self, earlier: dict[str, Any] | None) -> Iterator[None]:
        now = self.capture() if earlier else None
        if now is not None:
            self._trainer.datamodule.load_state_dict(copy.deepcopy(earlier))
        yield
        if now is not None:
            self._trainer.datamodule.load_state_dict(now)
