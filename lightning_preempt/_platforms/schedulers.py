"""What schedulers allow and need when they end a job."""

import os
import subprocess

from lightning_preempt._log import log, printable
from lightning_preempt._platforms.notices import CLOUDS

# The variable that shows a platform, its name, and its default seconds from SIGTERM to SIGKILL.
_GRACE = [
    ("SLURM_JOB_ID", "SLURM", 30.0),
    ("TORCHELASTIC_RUN_ID", "torchrun", 30.0),
    ("KUBERNETES_SERVICE_HOST", "Kubernetes", 30.0),
    ("TRAINING_JOB_NAME", "SageMaker", 120.0),
]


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
