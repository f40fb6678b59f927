"""This `fit` beside the training that it has chosen: what the user has edited, and whether that may go on."""

from dataclasses import replace
from typing import Any, cast

from lightning_preempt import _visits
from lightning_preempt._errors import ConfigurationError, IncompatibleCheckpointError
from lightning_preempt._io.keys import KEY
from lightning_preempt._io.reader import Checkpoint
from lightning_preempt._log import listed, printable
from lightning_preempt._platforms import trials
from lightning_preempt._ranks.ranks import Ranks
from lightning_preempt._session import catalog, identity
from lightning_preempt._session.choice import Kind
from lightning_preempt._session.identity import Identity
from lightning_preempt._session.messages import how_to_start_over
from lightning_preempt._session.migration import migrate
from lightning_preempt._session.training import Resume, Training
from lightning_preempt._settings import Settings
from lightning_preempt._state.description import Description, Edit, differences
from lightning_preempt._store.history import History
from lightning_preempt._store.names import CheckpointName
from lightning_preempt._values.digest import digest


class Rerun:
    """Make it before anything is loaded, so that every attempt describes the model at the same moment."""

    def __init__(self, training: Training, settings: Settings, conditions: Identity, ranks: Ranks) -> None:
        self._training = training
        self._ranks = ranks
        outline = training.outline()
        self._is_strict = outline.is_strict
        self.now = identity.identify(outline, settings, conditions, ranks.size)
        self.now = identity.with_parameters(self.now, training.model.parameters())

        def find() -> tuple[Any, ...]:
            job, choice, record = catalog.find_training(settings, self.now, training.module)
            repeated = [each for each in _visits.earlier(job.job_url, job.origin) if each["number"] == choice.number]
            return job.job_id, choice, record.get("descends_from"), repeated[0]["began_with"] if repeated else None

        job_id, self.choice, self.descends_from, began_with = ranks.on_first(find)
        self.settings = replace(settings, job_id=job_id)
        if self.choice.kind is Kind.REFUSED:
            raise self._refusal(list(self.choice.differences))
        # A `fit` that is called again may get the module that has been trained since.
        self._is_same_module = bool(began_with) and catalog.last_modules.get(self.settings.job_url) is training.module
        began_with = began_with or {"parameters": self.now["parameters"], "numbers": self.now["numbers"]}
        self.now = cast(Identity, {**self.choice.identity, **began_with})
        self.before: Identity = {}  # Of the checkpoint that is loaded.
        self._data_before: Description = {}  # As its loaders were last made.
        self._is_finished = False
        self._visit: _visits.Visit = {
            "number": self.choice.number,
            "stored_as": self.choice.number,
            "callback": settings.callback,
            "identity": self.choice.identity,
            "began_with": began_with,
            "ended": None,
            "final_checkpoint": None,
            "final_weights": None,
        }

    @property
    def is_seeded(self) -> bool:
        """A large seed looks like none, until a second launch has it too."""
        return self.now["is_seeded"] or identity.is_seeded_alike(self.before, self.now)

    def prefers_handed_in(self, path: object, own: Checkpoint | None) -> bool:
        """For rank 0. What Ray hands to a trial wins if it is from another trial, or newer than the trial's `own`."""
        if not trials.ray_trial():
            return False
        if other := trials.checkpoint_of_other_trial():
            self.descends_from = f"{digest(other):x}"
        if own is None or own.manifest.summary.get("descends_from") != self.descends_from:
            return True
        step = None if other else self._training.step_in(path)
        return step is not None and step > own.manifest.summary["step"]

    def note_loaded(self, checkpoint: Checkpoint, name: CheckpointName | None, history: History) -> None:
        """Without a `name`, it is another training's."""
        if not (isinstance(checkpoint.state, dict) and KEY in checkpoint.state):
            raise ConfigurationError(
                f"{printable(self.settings.job_url)} was written by ShardedCheckpointIO and is not a job. Choose "
                "another dirpath or job_id, and pass this one as ckpt_path."
            )
        migrate(checkpoint.state)
        ours = checkpoint.state[KEY]
        self.before = ours["identity"]
        self._data_before = self._training.data.description_in(ours["data"])
        if name is None:
            return
        is_latest = name.attempt == history.trainings()[name.fit][-1]
        self._is_finished = is_latest and bool(checkpoint.manifest.summary.get("finished"))
        self._visit["stored_as"] = name.fit
        self._visit["final_checkpoint"] = str(name)
        changes = differences(self.before["parameters"], self.now["parameters"])
        if changes and self._is_strict:
            raise IncompatibleCheckpointError(
                f"The checkpoint of {self.settings.label} is of a different model: {listed(changes)}. If you have only "
                f"added or removed layers, set strict_loading = False on the module. {how_to_start_over(self.settings)}"
            )

    def resume(self, *, is_warm_start: bool) -> Resume:
        added = self.now["parameters"].keys() - self.before.get("parameters", self.now["parameters"]).keys()
        is_edited = bool(self.early_edits()) or self.before.get("ranks", self.now["ranks"]) != self.now["ranks"]
        return Resume(is_warm_start, is_edited, self._is_same_module, added)

    def edited_numbers(self) -> list[Edit]:
        return differences(self.before.get("numbers", {}), self.now["numbers"], in_both=True)

    def early_edits(self) -> list[Edit]:
        before = self.before
        found = identity.edits(before, self.now) + identity.method_edits(before, self.now)
        return found + identity.limit_edits(before, self.now)

    def data_edits(self) -> list[Edit]:
        """Once the loaders are made."""
        if self.before.get("ranks") != self.now["ranks"]:
            return []
        data = self._training.data.description
        by_content = identity.is_seeded_alike(self.before, self.now)
        return identity.data_edits(self._data_before, data, by_content=by_content)

    def require_same_work(self, *, trains_on: bool) -> None:
        """A finished model is handed back only to the same work, and only a higher limit continues it."""

        def find() -> list[Edit]:
            if not self._visit["final_checkpoint"]:
                return []
            is_as_large = self.before.get("ranks", self.now["ranks"]) == self.now["ranks"]
            of_setup = self._training.optimizers.edits if is_as_large else []
            if not trains_on:
                early = identity.edits(self.before, self.now) + identity.method_edits(self.before, self.now)
                is_comparable = is_as_large and self._is_finished
                done = self._training.overshoot(knows_limits="limits" in self.before) if is_comparable else []
                return early + self.data_edits() + of_setup + done
            is_closed = self._is_finished or self.choice.kind is Kind.MOVED
            # A higher limit stretches the schedules.
            return (
                self.data_edits() + [each for each in of_setup if each.name.startswith("optimizers")]
                if is_closed
                else []
            )

        found = list(dict.fromkeys(self._ranks.on_first(find)))
        if found:
            raise self._refusal(found)

    def refuse_other_split(self, parts: list[str]) -> None:
        """Every rank must call this."""
        parts = self._ranks.combine(parts, lambda of_each_rank: max(of_each_rank, key=len))
        if not parts:
            return
        seed = self.before["seed"]
        fix = "Seed the generator that splits it, or split it as before."
        if seed != self.now["seed"]:
            fix = f"If torch splits it, call torch.manual_seed({seed}) at the script's start, which is the seed it had."
        raise IncompatibleCheckpointError(
            f"The script has split its data otherwise than before ({listed(parts, separator=', ')}), so the model "
            f"has trained on samples that are held out now. Nothing was trained. {fix} If none are held out, name "
            f"that part in exclude_state=. {how_to_start_over(self.settings)}"
        )

    # A fit takes its place in the script once it has a claim or a checkpoint.

    def note_claim(self) -> None:
        self._visit["stored_as"] = self.choice.number
        self._visit["final_checkpoint"] = None
        self._write()

    def note_failure(self, exception: BaseException) -> None:
        self._visit["ended"] = "interrupted" if isinstance(exception, KeyboardInterrupt) else None
        self._write()

    def note_finished(self, committed: CheckpointName | None) -> None:
        if committed:
            self._visit["final_checkpoint"] = str(committed)
        if self._visit["final_checkpoint"]:
            self._visit["ended"] = "finished"
            self._visit["final_weights"] = identity.describe_weights(self._training.model.parameters())
            self._write()

    def _write(self) -> None:
        url = self.settings.job_url
        _visits.note(url, self.settings.origin, self._visit, is_first_rank=self._ranks.rank == 0)
        catalog.last_modules[url] = self._training.module

    def _refusal(self, found: list[Edit]) -> IncompatibleCheckpointError:
        state = "holds" if self.choice.kind is Kind.MOVED else "has finished, and was"
        return IncompatibleCheckpointError(
            f"Nothing was trained: {self.settings.label} {state} another training: {listed(found)}. "
            f"{how_to_start_over(self.settings)} To go on from its weights, also pass its URL as ckpt_path. To use "
            "them as they are, run `lightning-preempt export`, or name what does not matter in exclude_state=."
        )
