"""What schedulers allow and need when they end a job."""

import os
import signal
import subprocess

from lightning_preempt._log import log, printable
from lightning_preempt._platforms import job_ids
from lightning_preempt._platforms.notices import CLOUDS
from lightning_preempt._processes import this_machine

# The variable that shows a platform, its name, and its default seconds from the first signal to SIGKILL.
_GRACE = [
    ("SLURM_JOB_ID", "SLURM", 30.0),
    ("LSB_JOBID", "LSF", 20.0),
    ("TORCHELASTIC_RUN_ID", "torchrun", 30.0),
    ("KUBERNETES_SERVICE_HOST", "Kubernetes", 30.0),
    ("TRAINING_JOB_NAME", "SageMaker", 120.0),
]
_PREEMPT_WITH_SIGINT = ("LSB_JOBID", "MODAL_TASK_ID")
# Each counts the tries of one job, from this number.
_TRIES = {
    "SLURM_RESTART_COUNT": 0,
    "TORCHELASTIC_RESTART_COUNT": 0,
    "BATCH_TASK_RETRY_ATTEMPT": 0,
    "AWS_BATCH_JOB_ATTEMPT": 1,
}


def stop_signals() -> list[int]:
    """On a terminal, SIGINT is someone's Ctrl+C even under LSF and Modal."""
    is_interactive = os.isatty(0) or os.environ.get("LSB_INTERACTIVE") == "Y"
    takes_sigint = not is_interactive and any(variable in os.environ for variable in _PREEMPT_WITH_SIGINT)
    return [signal.SIGTERM, *[signal.SIGINT] * takes_sigint]


def retries() -> tuple[int, str]:
    """How often the platform says that this job has run before, and in which variable."""
    counts = {name: os.environ.get(name, "").strip() for name in _TRIES}
    found = [(int(count) - _TRIES[name], name) for name, count in counts.items() if count.isdecimal()]
    return max(found, default=(0, ""))


def allocation() -> str | None:
    """The same for all that runs in one try of a scheduler's job. Without a count of tries, the machine tells."""
    job = job_ids.scheduled_job()
    if job is None:
        return None
    counts = [os.environ.get(name, "") for name in _TRIES]
    has_count = "SLURM_JOB_ID" in os.environ or any(counts)
    return " ".join([job, *counts, "" if has_count else this_machine()]).strip()


def shortest_notice(cloud: str | None) -> tuple[float, str] | None:
    """In seconds, and who gives it."""
    notices = [(seconds, name) for variable, name, seconds in _GRACE if variable in os.environ]
    if cloud:
        notices.append((CLOUDS[cloud].notice_seconds, cloud))
    return min(notices, default=None)


def requeue() -> None:
    job = os.environ.get("SLURM_JOB_ID", "")
    if "SLURM_ARRAY_JOB_ID" in os.environ:
        job = f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ.get('SLURM_ARRAY_TASK_ID', '')}"
    try:
        # In a session of its own, because the requeue makes SLURM signal this job's process group.
        done = subprocess.run(
            ["scontrol", "requeue", job], capture_output=True, text=True, timeout=20, start_new_session=True
        )
        problem = (done.stderr.strip() or f"exit status {done.returncode}") if done.returncode else None
    except (OSError, subprocess.TimeoutExpired) as error:
        problem = str(error)
    if problem:
        log.error(printable(f"Could not requeue SLURM job {job} ({problem}). Run: scontrol requeue {job}"))
    else:
        log.info(printable(f"Requeued SLURM job {job}."))
