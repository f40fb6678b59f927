"""What schedulers allow and need when they end a job."""

import os
import re
import signal
import subprocess
from contextlib import suppress

import psutil

from lightning_preempt._durations import format_duration
from lightning_preempt._log import log, printable
from lightning_preempt._platforms import job_ids
from lightning_preempt._platforms.notices import CLOUDS
from lightning_preempt._platforms.signals import unclaimed
from lightning_preempt._processes import this_machine

# The variable that shows a platform, its name, and its default seconds from the first signal to SIGKILL.
_GRACE = [
    ("SLURM_JOB_ID", "SLURM", 30.0),
    ("LSB_JOBID", "LSF", 20.0),
    ("KUBERNETES_SERVICE_HOST", "Kubernetes", 30.0),
    ("TRAINING_JOB_NAME", "SageMaker", 120.0),
]
_TORCHRUN_SECONDS = 30.0
_OPEN_MPI_VARIABLE = "OMPI_MCA_odls_base_sigkill_timeout"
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
    before_run_limit = unclaimed("SIGUSR2") if "LSB_JOBID" in os.environ else []
    return [signal.SIGTERM, *[signal.SIGINT] * takes_sigint, *before_run_limit]


def warning_signal() -> int | None:
    """After which a job requeues itself."""
    return signal.SIGUSR1 if "SLURM_JOB_ID" in os.environ else None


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
    notices += filter(None, [_launchers_notice()])
    if cloud:
        notices.append((CLOUDS[cloud].notice_seconds, cloud))
    return min(notices, default=None)


def effective_grace(seconds: float | None) -> float | None:
    """A launcher kills its ranks after its own time, whatever the platform allows."""
    launcher = _launchers_notice()
    return min(seconds, launcher[0]) if seconds and launcher else seconds


def obstacle_to_last_save(grace_seconds: float | None) -> str | None:
    """A warning, where something stands between the platform's signal and the save."""
    seconds, launcher = _launchers_notice() or (0.0, None)
    if launcher and seconds < (grace_seconds or 2):
        setting = _OPEN_MPI_VARIABLE if launcher == "Open MPI" else "TORCH_ELASTIC_SHUTDOWN_TIMEOUT"
        return (
            f"{launcher} kills its ranks {format_duration(seconds)} after a signal, so the last save has only that "
            f"long. Set {setting}={grace_seconds or 30:.0f} before it starts."
        )
    if "SM_USER_ENTRY_POINT" in os.environ:
        return (
            "SageMaker's training toolkit has started this script, and passes no signal on. A stop will lose the steps "
            "since the last regular save. Make the script the container's entry point."
        )
    return None


def is_preempted_by_slurm() -> bool:
    """Whether this job is in a preemption's GraceTime. Before SLURM 24.05, one that exits in it is not requeued."""
    if "SLURM_JOB_ID" not in os.environ:
        return False
    with suppress(OSError, subprocess.SubprocessError, KeyError):
        job = _show("job", os.environ["SLURM_JOB_ID"])
        is_preempted = job["JobState"] == "RUNNING" and job["PreemptTime"] != "None" and job["Requeue"] == "1"
        return is_preempted and "CANCEL" not in _show("partition", job["Partition"])["PreemptMode"]
    return False


def time_limit() -> float | None:
    """When SLURM will end this job, as a Unix time. It is asked, since a limit can be changed."""
    with suppress(OSError, subprocess.SubprocessError, KeyError):
        end = _show("job", os.environ["SLURM_JOB_ID"])["EndTime"]
        return float(end) if end.isdecimal() else None
    return time_limit_at_start()


def time_limit_at_start() -> float | None:
    """From SLURM 23.02 on."""
    end = os.environ.get("SLURM_JOB_END_TIME", "").strip()
    return float(end) if end.isdecimal() else None


def can_requeue() -> bool:
    with suppress(OSError, subprocess.SubprocessError, KeyError):
        job = _show("job", os.environ["SLURM_JOB_ID"])
        return job["Requeue"] == job["BatchFlag"] == "1"
    return False


def requeue() -> None:
    job = os.environ.get("SLURM_JOB_ID", "")
    if "SLURM_ARRAY_JOB_ID" in os.environ:
        job = f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ.get('SLURM_ARRAY_TASK_ID', '')}"
    try:
        done = _scontrol("requeue", job, seconds=20)
        problem = (done.stderr.strip() or f"exit status {done.returncode}") if done.returncode else None
    except (OSError, subprocess.TimeoutExpired) as error:
        problem = str(error)
    if problem:
        log.error(printable(f"Could not requeue SLURM job {job} ({problem}). Run: scontrol requeue {job}"))
    else:
        log.info(printable(f"Requeued SLURM job {job}."))


def _show(kind: str, name: str) -> dict[str, str]:
    return dict(re.findall(r"(\w+)=(\S*)", _scontrol("show", kind, name, seconds=5).stdout))


def _scontrol(*words: str, seconds: float) -> "subprocess.CompletedProcess[str]":
    """In a session of its own, because a requeue makes SLURM signal this job's process group."""
    return subprocess.run(
        ["scontrol", *words],
        capture_output=True,
        errors="replace",
        timeout=seconds,
        start_new_session=True,
        env={**os.environ, "SLURM_TIME_FORMAT": "%s"},
    )


def _launchers_notice() -> tuple[float, str] | None:
    if "TORCHELASTIC_RUN_ID" in os.environ:
        flag = None
        with suppress(psutil.Error):
            flag = re.search(r"--shutdown[-_]timeout[ =](\d+)", " ".join(psutil.Process(os.getppid()).cmdline()))
        return _seconds(
            flag[1] if flag else os.environ.get("TORCH_ELASTIC_SHUTDOWN_TIMEOUT"), _TORCHRUN_SECONDS
        ), "torchrun"
    if "OMPI_COMM_WORLD_SIZE" in os.environ:
        return _seconds(os.environ.get(_OPEN_MPI_VARIABLE), 1.0), "Open MPI"
    return None


def _seconds(text: str | None, default: float) -> float:
    return max(1.0, float(text)) if text and text.strip().isdecimal() else default
