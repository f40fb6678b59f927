"""Loads the newest valid checkpoint, and passes over damaged ones with all ranks in step."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from lightning_preempt._errors import CheckpointNotFoundError, DamagedCheckpointError, StoreError
from lightning_preempt._io.paths import refuse_folder_of_jobs
from lightning_preempt._io.reader import Checkpoint, LoadOptions, read
from lightning_preempt._log import counted, log
from lightning_preempt._store import names
from lightning_preempt._store.checkpoint import read_manifest
from lightning_preempt._store.history import History
from lightning_preempt._store.job import Job
from lightning_preempt._store.manifest import has_diverged
from lightning_preempt._store.names import CheckpointName
from lightning_preempt._store.store import Store
from lightning_preempt._visits import training_meant_by

_MAX_LISTINGS = 5


@dataclass
class SearchResult:
    """What a search loaded, if anything, and what it passed over."""

    history: History
    checkpoint: Checkpoint | None = None
    name: CheckpointName | None = None
    damaged: dict[CheckpointName, str] = field(default_factory=dict)  # Newest first, with what is wrong.
    diverged: list[CheckpointName] = field(default_factory=list)  # Passed over for weights that are not finite.
    too_old: bool = False

    @property
    def passed_over(self) -> set[CheckpointName]:
        return {*self.damaged, *self.diverged}

    @property
    def steps_lost(self) -> int:
        """To damage and divergence."""
        return max(0, max(self.passed_over).step - self.name.step) if self.passed_over and self.name else 0


def load_newest_valid(
    job: Job,
    options: LoadOptions,
    fit: int | None = None,
    max_rollback_steps: int | None = None,
    history: History | None = None,
) -> SearchResult:
    for _ in range(_MAX_LISTINGS):
        result = SearchResult(history or options.ranks.on_first(job.glance))
        history = None
        try:
            _pass_over_damage(result, job, options, fit, max_rollback_steps)
        except CheckpointNotFoundError:
            continue  # An attempt that is still alive pruned it, so there is a newer one.
        return result
    raise StoreError(
        f"Checkpoints in {job.store} are deleted faster than they can be read. Stop the other attempt of this job, "
        "or raise its keep_last."
    )


def _pass_over_damage(
    result: SearchResult,
    job: Job,
    options: LoadOptions,
    fit: int | None,
    max_rollback_steps: int | None,
) -> None:
    ranks = options.ranks

    def try_loading(name: CheckpointName, *, finite_only: bool) -> bool:
        folder = job.folder(name)
        try:
            manifest = ranks.on_first(lambda: read_manifest(folder))
            # New infinite weights may be meant. They were the start of a divergence only if NaN followed.
            if finite_only and not manifest.is_finite and (has_diverged(manifest.summary) or result.diverged):
                result.diverged.append(name)
            else:
                result.checkpoint = read(folder, manifest, options)
                result.name = name
        except DamagedCheckpointError as error:
            result.damaged[name] = str(error)
            if ranks.rank == 0:
                log.warning(f"Checkpoint at step {name.step} is damaged: {error}. It is {folder}")
        return result.checkpoint is not None

    def candidates() -> Iterator[CheckpointName]:
        """Older folders are listed only when they are needed."""
        tried: set[CheckpointName] = set()
        while True:
            yield from (untried := [name for name in result.history.candidates(fit) if name not in tried])
            tried.update(untried)
            if not result.history.unlisted_of(fit):
                return
            result.history = ranks.on_first(lambda: job.look_further(result.history, fit))

    for name in candidates():
        if max_rollback_steps is not None and result.history.candidates(fit)[0].step - name.step > max_rollback_steps:
            result.too_old = True
            return
        if try_loading(name, finite_only=True):
            return
    # No checkpoint has finite weights, so the model may hold a NaN by design.
    diverged = result.diverged
    result.diverged = []
    any(try_loading(name, finite_only=False) for name in diverged)


def is_ours(store: Store) -> bool:
    """Whether `store` is the folder of a checkpoint or of a job."""
    return Job(store).has_checkpoints() or _is_checkpoint(store)


def load(store: Store, options: LoadOptions, fit: int | None = None) -> Checkpoint:
    """Loads the checkpoint in `store`, or the newest valid one of one training of the job in `store`.

    That is training `fit`, or else the one that this script has run last, or else the one that was saved last.
    """
    ranks = options.ranks
    job = Job(store)
    history, fit = ranks.on_first(lambda: (job.look_further(job.glance(), None), fit or training_meant_by(store.url)))
    fit = fit if fit in history.trainings() else next((name.fit for name in history.candidates()), None)
    result = load_newest_valid(job, options, fit, history=history)
    if result.checkpoint and result.name and result.diverged:
        raise DamagedCheckpointError(
            f"The weights of {store} are NaN or infinite at step {result.diverged[0].step}, its newest checkpoint. The "
            f"last finite one is of step {result.name.step}. To use that, give its URL: {result.checkpoint.folder}"
        )
    if result.checkpoint and has_diverged(result.checkpoint.manifest.summary):
        raise DamagedCheckpointError(
            f"The weights of {store} are NaN or infinite, in every checkpoint that it has. To use the newest all the "
            f"same, give its URL: {result.checkpoint.folder}"
        )
    if result.checkpoint:
        return result.checkpoint
    if result.damaged:
        problems = "; ".join(f"step {name.step}: {problem}" for name, problem in result.damaged.items())
        raise DamagedCheckpointError(
            f"{store} has {counted(len(result.damaged), 'checkpoint')}, and none is whole ({problems})."
        )
    if not ranks.on_first(lambda: _is_checkpoint(store)):
        ranks.on_first(lambda: refuse_folder_of_jobs(store, "The URL"))
        raise CheckpointNotFoundError(
            f"{store} holds no committed checkpoint. Give a checkpoint's URL or a job's, which ends in its job ID."
        )
    try:
        manifest = ranks.on_first(lambda: read_manifest(store))
        return read(store, manifest, options)
    except DamagedCheckpointError as error:
        raise DamagedCheckpointError(f"Checkpoint {store} is damaged: {error}.") from None


def _is_checkpoint(store: Store) -> bool:
    """By its name too, so that one which has been pruned is reported as such."""
    if names.job_url_of(store.url):
        return True
    return any(key in (names.MARKER, names.MANIFEST) or names.is_data_file(key) for key in store.list())
