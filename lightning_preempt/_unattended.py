"""The callback that a Trainer gets from `LIGHTNING_PREEMPT_DIRPATH`."""

import inspect
import re
from typing import TYPE_CHECKING, cast

from lightning_preempt._bases import LightningModule, Trainer
from lightning_preempt._errors import ConfigurationError, UnsupportedError
from lightning_preempt._lightning.workarounds import is_trial_run
from lightning_preempt._log import log
from lightning_preempt._variables import arguments_from_variables, variable_of
from lightning_preempt.callback import PreemptCheckpoint

if TYPE_CHECKING:
    import lightning.pytorch as pl


class PreemptCheckpointFromEnvironment(PreemptCheckpoint):
    """It stands aside for the script's own, and wherever it cannot protect. A wrong variable stops only a `fit`."""

    _is_scripts = False

    def __init__(self) -> None:
        self._problem: str | None = None
        self._has_spoken = False
        self._is_first_rank = True
        arguments = list(inspect.signature(PreemptCheckpoint).parameters)
        given = {}
        try:
            given = arguments_from_variables(arguments)
            super().__init__(**given)
        except ConfigurationError as error:
            named = [variable_of(each) for each in given if re.search(rf"\b{each}\b", str(error))]
            self._problem = f"{error} See {' and '.join(named)}." if named else str(error)
            self._after_init()

    def _before_setup(self, trainer: Trainer) -> None:
        if not (self._problem or _has_own(trainer)):
            super()._before_setup(trainer)

    def setup(self, trainer: "pl.Trainer", pl_module: LightningModule, stage: str) -> None:
        trainer = cast(Trainer, trainer)
        self._is_first_rank = trainer.is_global_zero
        if _has_own(trainer):
            return
        if stage != "fit" or is_trial_run(trainer):
            what = "a trial run" if stage == "fit" else f"`{getattr(stage, 'value', stage)}`"
            if self._is_first_rank and not self._has_spoken:
                log.info(f"{variable_of('dirpath')} is set, and there is nothing to save in {what}.")
        elif self._problem:
            raise ConfigurationError(self._problem)
        self._has_spoken = True
        if not self._problem:
            try:
                super().setup(trainer, pl_module, stage)
            except UnsupportedError as error:
                self._give_up(error)

    def __getstate__(self) -> dict[str, object]:
        return dict(vars(self)) if self._problem else super().__getstate__()

    def _give_up(self, error: UnsupportedError) -> None:
        self._close(None)
        if self._is_first_rank:
            log.warning(f"{variable_of('dirpath')} is set, but this fit runs without protection. {error}")


def _has_own(trainer: Trainer) -> bool:
    return any(isinstance(each, PreemptCheckpoint) and each._is_scripts for each in trainer.callbacks)
