"""Decides what a fit starts from, and says so in one line."""

import os
from typing import Any

from lightning_preempt._errors import ConfigurationError, DamagedCheckpointError, StoreError
from lightning_preempt._fit.settings import Settings
from lightning_preempt._log import counted, printable
from lightning_preempt._resume.keys import KEY
from lightning_preempt._store import urls
from lightning_preempt._store.job import Job
from lightning_preempt._store.store import Store
from lightning_preempt._transfer.reader import Loaded, Reading
from lightning_preempt._transfer.recovery import Recovery, is_ours, load, recover


def find_own_checkpoint(job: Job, reading: Reading, settings: Settings, fit: int) -> Recovery:
    """Returns without a checkpoint only where starting over is right."""
    if not settings.auto_resume:
        return Recovery(reading.ranks.on_first(job.history))
    recovery = recover(job, reading, fit, settings.max_rollback_steps)
    if recovery.loaded is None and recovery.history.candidates(fit) and settings.on_corrupt == "error":
        problems = [f"step {name.step}: {problem}" for name, problem in recovery.damaged.items()]
        problems += [f"step {name.step}: its weights are not finite" for name in recovery.diverged]
        if recovery.too_old:
            problems.append(f"the rest lie more than max_rollback_steps={settings.max_rollback_steps} behind")
        raise DamagedCheckpointError(
            f"No checkpoint of {settings.label} in {job.store} is usable ({'; '.join(problems)}). No training was "
            'done. Put back a good copy, or pass on_corrupt="restart" to start over.'
        )
    return recovery


def load_ckpt_path(ckpt_path: Any, reading: Reading, settings: Settings) -> Loaded | None:
    """Loads `ckpt_path` if it is one of our checkpoints or jobs. Anything else is Lightning's business."""
    if not ckpt_path or not isinstance(ckpt_path, str | os.PathLike):
        return None
    try:
        url = urls.normalize(ckpt_path, "ckpt_path")
    except ConfigurationError:
        return None
    scheme, ours = urls.scheme_of(url), urls.scheme_of(settings.dirpath)
    same_kind = urls.CLOUDS.get(scheme, scheme) == urls.CLOUDS.get(ours, ours)
    try:
        store = reading.ranks.on_all(lambda: Store.open(url, settings.storage_options if same_kind else None))
        if not reading.ranks.on_first(lambda: is_ours(store)):
            return None
    except StoreError:
        if url.endswith((".ckpt", ".pt", ".pth")):  # A file may be readable where nothing can be listed.
            return None
        raise
    return load(store, reading)


def load_warm_start(ckpt_path: Any, reading: Reading, settings: Settings) -> Loaded | None:
    loaded = load_ckpt_path(ckpt_path, reading, settings)
    if loaded and KEY in loaded.state:
        loaded.state[KEY]["should_stop"] = False  # That was another job's decision.
    return loaded


def describe_start(recovery: Recovery, ckpt_path: Any, settings: Settings, fit: int) -> str:
    job = f"{settings.label} ({settings.job_id.source})"
    if recovery.loaded and recovery.name:
        reasons = [f"{len(recovery.damaged)} damaged"] if recovery.damaged else []
        reasons += [f"{len(recovery.diverged)} with NaN or infinite weights"] if recovery.diverged else []
        cost = f" Passing over {' and '.join(reasons)} cost {counted(recovery.steps_lost, 'step')}." if reasons else ""
        state = (
            "where it had finished"
            if recovery.loaded.manifest.summary.get("finished")
            else "its newest valid checkpoint"
        )
        unused = " It takes the place of ckpt_path." if ckpt_path else ""
        return f"Resuming {job} from step {recovery.name.step}, {state}.{cost}{unused}"
    if not settings.auto_resume:
        why = "auto_resume is off, so every retry will start over too"
    elif recovery.history.candidates(fit):
        why = 'none of its checkpoints is usable, and on_corrupt is "restart"'
    else:
        why = f"there is no checkpoint in {printable(settings.job_url)}"
    return f"Starting {job} from {printable(str(ckpt_path)) if ckpt_path else 'scratch'}: {why}."
