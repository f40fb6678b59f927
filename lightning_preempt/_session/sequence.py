"""One job holds a sequence of trainings, and a rerun of the script meets them in the same order."""

import atexit
import json
import os
import tempfile
import weakref
from contextlib import suppress
from pathlib import Path
from typing import TypedDict

from lightning_preempt._checks import plan
from lightning_preempt._ranks.ranks import Ranks
from lightning_preempt._session.identity import IdentityRecord, describe_weights
from lightning_preempt._session.training import Launcher, Outline, Training
from lightning_preempt._settings import Settings, own_origins
from lightning_preempt._state.description import is_close
from lightning_preempt._store.names import CheckpointName
from lightning_preempt._values.digest import digest


class _Earlier(TypedDict):
    """The last training that this script ran in one job."""

    number: int
    stored_as: int  # The number of its checkpoints, which is an earlier one's if it had nothing to add to those.
    identity: int
    settings: int
    parameters: dict[str, str]
    starting_weights: list[float]
    final_weights: list[float] | None  # Once it has ended.
    limits: list[float]
    is_finished: bool
    is_interrupted: bool  # By Ctrl+C, as in a notebook, where the cell that seeds may not be run again.


_earlier: dict[str, _Earlier] = {}  # By the job's URL.
_models: "weakref.WeakValueDictionary[str, object]" = weakref.WeakValueDictionary()


class PlaceInSequence:
    """Decides which of the job's trainings this one is. Rank 0 alone remembers."""

    def __init__(
        self,
        training: Training,
        outline: Outline,
        settings: Settings,
        ranks: Ranks,
        record: IdentityRecord,
        launcher: Launcher,
    ) -> None:
        self._training = training
        self._url = settings.job_url
        self._is_first_rank = ranks.rank == 0
        # Where the ranks are new for each training, what they learn goes through a file.
        self._file = _file_of(settings.origin) if launcher.starts_new_ranks else None
        seed = record["seed"] if record["is_seeded"] else None
        self._now: _Earlier = {
            "number": 1,
            "stored_as": 1,
            "identity": digest([sorted(record["hyperparameters"].items()), seed, outline.data]),
            "settings": digest(outline.settings),
            "parameters": record["parameters"],
            "starting_weights": record["starting_weights"],
            "final_weights": None,
            "limits": outline.limits,
            "is_finished": False,
            "is_interrupted": False,
        }
        self._now, self.goes_on_from = ranks.on_first(
            lambda: self._follow(self._read().get(self._url), record["is_seeded"])
        )
        self.number = self._now["number"]
        record["parameters"] = self._now["parameters"]
        record["starting_weights"] = self._now["starting_weights"]

    def note_checkpoint(self, name: CheckpointName) -> None:
        self._now["stored_as"] = name.fit

    def note_start(self) -> None:
        """A fit that fails before this, as one that is refused does, takes no place in the sequence."""
        self._now["stored_as"] = self.number
        self._write()

    def note_failure(self, exception: BaseException) -> None:
        self._now["is_interrupted"] = isinstance(exception, KeyboardInterrupt)
        self._write()

    def note_finished(self) -> None:
        self._now["is_finished"] = True
        self._now["final_weights"] = describe_weights(self._training.model)
        self._write()

    def _follow(self, earlier: _Earlier | None, is_seeded: bool) -> tuple[_Earlier, int | None]:
        now = self._now
        if earlier is None:
            return now, None
        has_its_weights = earlier["final_weights"] and is_close(earlier["final_weights"], now["starting_weights"])
        is_its_model = has_its_weights or _models.get(self._url) is self._training.module
        begins_alike = (
            not is_seeded or earlier["is_interrupted"] or is_close(earlier["starting_weights"], now["starting_weights"])
        )
        is_built_alike = (earlier["settings"], earlier["parameters"]) == (
            now["settings"],
            now["parameters"],
        ) and begins_alike
        is_same = earlier["identity"] == now["identity"] and (is_its_model or is_built_alike)
        if is_same and not earlier["is_finished"]:
            return {**earlier, "limits": now["limits"], "is_interrupted": False}, None
        limits = list(zip(earlier["limits"], now["limits"], strict=True))
        has_higher_limit = any(new > old for old, new in limits) and all(new >= old for old, new in limits)
        # It gets a number of its own, so that a rerun finds the shorter training as it finished.
        goes_on = is_same and has_higher_limit and not is_its_model
        number = earlier["number"] + 1
        return {**now, "number": number, "stored_as": number}, earlier["stored_as"] if goes_on else None

    def _read(self) -> dict[str, _Earlier]:
        with suppress(FileNotFoundError):
            if self._file:
                _earlier.update(json.loads(self._file.read_text()))
        return _earlier

    def _write(self) -> None:
        if self._is_first_rank:
            self._read()[self._url] = self._now
            _models[self._url] = self._training.module
            if self._file:
                self._file.write_text(json.dumps(_earlier))


def _file_of(origin: str) -> Path:
    folder = os.environ.get(plan.VARIABLE) or tempfile.gettempdir()  # A rehearsal kills, and must leave nothing.
    return Path(folder, f"lightning-preempt-{origin}.json")


@atexit.register
def _remove_files() -> None:
    for origin in own_origins():
        with suppress(OSError):
            os.remove(_file_of(origin))
