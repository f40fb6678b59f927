"""Makes all attempts of a job log to one run of each tracker. An attempt's claim holds the runs' IDs."""

import weakref
from collections import Counter

from lightning_preempt._bases import Trainer
from lightning_preempt._errors import StoreError
from lightning_preempt._lightning.launchers import is_child_of_script
from lightning_preempt._lightning.trackers import trackers_of
from lightning_preempt._log import log, printable
from lightning_preempt._settings import Settings
from lightning_preempt._store.job import Job
from lightning_preempt._store.store import Store

# A script may make a logger for each fold, and a rerun makes them in the same order.
_counts: Counter[tuple[str, str]] = Counter()  # By job and kind.
_keys: "weakref.WeakKeyDictionary[object, dict[str, str]]" = weakref.WeakKeyDictionary()  # By logger and job.


def join_runs(trainer: Trainer, settings: Settings) -> None:
    """For rank 0, before Lightning starts the loggers."""
    url = settings.job_url
    for kind, tracker in trackers_of(trainer):
        if url in (keys := _keys.setdefault(tracker.logger, {})):
            continue
        _counts[url, kind] += 1
        keys[url] = f"{kind} {_counts[url, kind]}"
        if tracker.has_users_id() or not settings.auto_resume or not (run := _earlier_run(settings, keys[url])):
            continue
        # A spawned rank is new for each fit, and cannot tell which of the script's loggers this is.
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


def runs_in_use(trainer: Trainer, settings: Settings) -> dict[str, str]:
    """For the claim."""
    keys = [(_keys.get(tracker.logger, {}).get(settings.job_url), tracker) for _, tracker in trackers_of(trainer)]
    return {key: run for key, tracker in keys if key and (run := tracker.started_run())}


def _earlier_run(settings: Settings, key: str) -> str | None:
    try:
        job = Job(Store.open(settings.job_url, settings.storage_options).with_few_retries())
        history = job.attempts_only()
        attempts = [each for each in reversed(history.recorded_attempts) if each.line == history.line]
        for some in (attempts[:1], attempts[1:]):
            for start, _ in job.records(some).values():
                if run := start.get("trackers", {}).get(key):
                    return str(run)
    except StoreError as error:
        log.warning(f"The logger starts a new run, because an earlier attempt's cannot be looked up. {error}")
    return None
