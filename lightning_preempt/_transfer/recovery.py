"""Finds the newest checkpoint that loads, with all ranks in step."""

from dataclasses import dataclass, field

from lightning_preempt._errors import CheckpointNotFoundError, DamagedCheckpointError, StoreError
from lightning_preempt._log import counted, log
from lightning_preempt._store import checkpoint, names
from lightning_preempt._store.job import History, Job
from lightning_preempt._store.names import CheckpointName
from lightning_preempt._store.store import Store
from lightning_preempt._transfer.reader import Loaded, Reading, read

_MAX_LISTINGS = 5


@dataclass
class Recovery:
    history: History
    loaded: Loaded | None = None
    name: CheckpointName | None = None
    damaged: dict[CheckpointName, str] = field(default_factory=dict)  # Newest first, with what is wrong.
    diverged: list[CheckpointName] = field(default_factory=list)  # Passed over for weights that are not finite.
    too_old: bool = False

    @property
    def steps_lost(self) -> int:
        """To damage and divergence."""
        passed_over = [*self.damaged, *self.diverged]
        return max(0, max(passed_over).step - self.name.step) if passed_over and self.name else 0


def recover(job: Job, reading: Reading, fit: int | None = None, max_rollback_steps: int | None = None) -> Recovery:
    for _ in range(_MAX_LISTINGS):
        recovery = Recovery(reading.ranks.on_first(job.history))
        try:
            _search(recovery, job, reading, recovery.history.candidates(fit), max_rollback_steps)
        except CheckpointNotFoundError:
            continue  # An attempt that is still alive pruned it, so there is a newer one.
        return recovery
    raise StoreError(
        f"Checkpoints in {job.store} are deleted faster than they can be read. Stop the other attempt of this job, "
        "or raise its keep_last."
    )


def _search(
    recovery: Recovery, job: Job, reading: Reading, candidates: list[CheckpointName], max_rollback_steps: int | None
) -> None:
    ranks = reading.ranks

    def attempt(name: CheckpointName, *, finite_only: bool) -> bool:
        folder = job.folder(name)
        try:
            manifest = ranks.on_first(lambda: checkpoint.read_manifest(folder))
            if finite_only and not manifest.is_finite:
                recovery.diverged.append(name)
            else:
                recovery.loaded, recovery.name = read(folder, manifest, reading), name
        except DamagedCheckpointError as error:
            recovery.damaged[name] = str(error)
            if ranks.rank == 0:
                log.warning(f"Checkpoint at step {name.step} is damaged: {error}. It is {folder}")
        return recovery.loaded is not None

    for name in candidates:
        if max_rollback_steps is not None and candidates[0].step - name.step > max_rollback_steps:
            recovery.too_old = True
            return
        if attempt(name, finite_only=True):
            return
    # No checkpoint has finite weights. Some models hold an infinite one by design.
    diverged, recovery.diverged = recovery.diverged, []
    any(attempt(name, finite_only=False) for name in diverged)


def is_ours(store: Store) -> bool:
    """Whether `store` is the folder of a checkpoint or of a job."""
    return bool((store / names.CHECKPOINTS).list()) or _is_checkpoint(store)


def load(store: Store, reading: Reading) -> Loaded:
    """Loads the checkpoint in `store`, or the newest valid one of the job in `store`."""
    ranks, recovery = reading.ranks, recover(Job(store), reading)
    if recovery.loaded:
        return recovery.loaded
    if recovery.damaged:
        problems = "; ".join(f"step {name.step}: {problem}" for name, problem in recovery.damaged.items())
        raise DamagedCheckpointError(
            f"{store} has {counted(len(recovery.damaged), 'checkpoint')}, and none is whole ({problems})."
        )
    if not ranks.on_first(lambda: _is_checkpoint(store)):
        raise CheckpointNotFoundError(
            f"{store} holds no committed checkpoint. Give a checkpoint's URL or a job's, which ends in its job ID."
        )
    try:
        manifest = ranks.on_first(lambda: checkpoint.read_manifest(store))
        return read(store, manifest, reading)
    except DamagedCheckpointError as error:
        raise DamagedCheckpointError(f"Checkpoint {store} is damaged: {error}.") from None


def _is_checkpoint(store: Store) -> bool:
    return any(key in (names.MARKER, names.MANIFEST) or names.is_data_file(key) for key in store.list())
