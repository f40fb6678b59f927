"""The Trainer's settings that Lightning reads as it goes, so that a hook may change them in mid-run."""

from lightning_preempt._state.part import Caveat

_NAMES = ("gradient_clip_val", "check_val_every_n_epoch", "log_every_n_steps")
SavedSettings = dict[str, tuple[float | None, float | None]]  # By name: at the start of training, and now.


class TrainerSettings:
    """Puts back what training has changed, unless the relaunched script starts from another value."""

    def __init__(self, trainer: object) -> None:
        self._trainer = trainer
        self.note_start()

    def note_start(self) -> None:
        self._at_start = {name: getattr(self._trainer, name) for name in _NAMES}

    def capture(self) -> SavedSettings:
        pairs = {name: (first, getattr(self._trainer, name)) for name, first in self._at_start.items()}
        return {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}

    def restore(self, saved: SavedSettings) -> list[Caveat]:
        for name in saved.keys() & self._at_start.keys():
            if saved[name][0] == self._at_start[name]:
                setattr(self._trainer, name, saved[name][1])
        return []
