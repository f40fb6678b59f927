"""Makes all attempts of a training log to one run of each tracker. An attempt's claim holds the runs' IDs."""

from lightning_preempt._bases import Trainer
from lightning_preempt._errors import StoreError
from lightning_preempt._lightning.launchers import is_child_of_script
from lightning_preempt._lightning.outline import outline_of
from lightning_preempt._lightning.trackers import Tracker, trackers_of
from lightning_preempt._log import log, printable
from lightning_preempt._session import catalog, identity
from lightning_preempt._settings import Settings


def join_runs(trainer: Trainer, settings: Settings) -> None:
    """For rank 0, before Lightning starts the loggers."""
    trackers = {key: each for key, each in _by_key(trainer).items() if not each.has_users_id()}
    runs = _earlier_runs(trainer, settings) if trackers and settings.auto_resume else {}
    for key, tracker in trackers.items():
        kind, _, number = key.partition(" ")
        # Format 2 counted the loggers of the whole script.
        of_kind = [run for name, run in runs.items() if name.startswith(f"{kind} ")][int(number) - 1 :]
        if not of_kind:
            continue
        run = of_kind[0]
        if (started := tracker.started_run()) or is_child_of_script(trainer):
            fix = tracker.fix if started else 'Use strategy="ddp", or give the logger a run ID.'
            if started != run:
                log.warning(
                    printable(f"{kind} cannot join the earlier attempt's run {run}, as it starts too early. {fix}")
                )
        elif tracker.join(run):
            log.info(printable(f"{kind} goes on with run {run}."))
        else:
            log.warning(printable(f"{kind} starts a new run, because the earlier attempt's, {run}, cannot be opened."))


def runs_in_use(trainer: Trainer) -> dict[str, str]:
    """For the claim."""
    return {key: run for key, tracker in _by_key(trainer).items() if (run := tracker.started_run())}


def _by_key(trainer: Trainer) -> dict[str, Tracker]:
    found: dict[str, Tracker] = {}
    for kind, tracker in trackers_of(trainer):
        found[f"{kind} {1 + sum(key.startswith(kind) for key in found)}"] = tracker
    return found


def _earlier_runs(trainer: Trainer, settings: Settings) -> dict[str, str]:
    """The model may not be built yet, so the training is chosen by what else is known of it."""
    outline = outline_of(trainer, {}, {}, settings.exclude_state)
    now = identity.identify(outline, settings, identity.run_conditions(), trainer.world_size)
    try:
        _, _, record = catalog.find_training(settings, now, trainer.lightning_module)
    except StoreError as error:
        log.warning(f"The logger starts a new run, because an earlier attempt's cannot be looked up. {error}")
        return {}
    return record.get("trackers", {})
