"""The key that stays the same when a platform retries a job, and the folder name that it maps to."""

import enum
import hashlib
import os
import re
import sys
from collections.abc import Mapping
from typing import NamedTuple

from lightning_preempt._platforms import command, trials

VARIABLE = "LIGHTNING_PREEMPT_JOB_ID"


class Source(enum.Enum):
    """Who has named the job."""

    USER = enum.auto()
    PLATFORM = enum.auto()
    COMMAND = enum.auto()


class JobId(NamedTuple):
    """An ID, and for the log where it came from."""

    value: str
    source: str
    named_by: Source = Source.PLATFORM
    formerly: str | None = None  # Of the job that versions up to 0.2 shared between this one and others.


class _Platform(NamedTuple):
    """The environment variables that identify a job on one platform."""

    name: str
    key: str
    prefix: str = ""  # A variable that separates jobs with the same key.
    task: str = ""  # A variable that separates the tasks of an array.


# A platform comes before those that it runs on.
_PLATFORMS = [
    _Platform("SkyPilot", "SKYPILOT_TASK_ID"),
    _Platform("Azure ML", "AZUREML_RUN_ID"),
    _Platform("Vertex AI", "CLOUD_ML_JOB_ID", task="CLOUD_ML_TRIAL_ID"),
    _Platform("SageMaker", "TRAINING_JOB_NAME"),
    _Platform("SLURM", "SLURM_ARRAY_JOB_ID", "SLURM_CLUSTER_NAME", "SLURM_ARRAY_TASK_ID"),
    _Platform("SLURM", "SLURM_JOB_ID", "SLURM_CLUSTER_NAME"),
    _Platform("LSF", "LSB_JOBID", task="LSB_JOBINDEX"),
    _Platform("PBS", "PBS_JOBID"),
    _Platform("Azure Batch", "AZ_BATCH_JOB_ID", task="AZ_BATCH_TASK_ID"),
    _Platform("GCP Batch", "BATCH_JOB_UID", task="BATCH_TASK_INDEX"),
    _Platform("AWS Batch", "AWS_BATCH_JOB_ID"),
    _Platform("torchrun", "TORCHELASTIC_RUN_ID"),
]
# Under one exported ID, versions up to 0.2 did not tell these tasks apart.
_FURTHER_TASKS = (
    "AWS_BATCH_JOB_ARRAY_INDEX",
    "PBS_ARRAY_INDEX",
    "PBS_ARRAYID",
    "AZ_BATCH_TASK_ID",
    "JOB_COMPLETION_INDEX",
)
_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_PLAIN = re.compile(r"[A-Za-z0-9]([A-Za-z0-9._-]{0,198}[A-Za-z0-9_-])?")


def detect() -> JobId:
    """The job's ID, with that of the trial where there is one. Without any, the command names the job."""
    environment = _environment()
    chosen = JobId(environment[VARIABLE], VARIABLE, Source.USER) if VARIABLE in environment else None
    # These trials may be retried under another job of the platform, so that job's ID is no part of theirs.
    if trial := _ray_trial() or _sweep_run(environment):
        return _join(chosen, trial)._replace(named_by=Source.PLATFORM)
    if chosen:
        shared = _join(chosen, _array_task(environment), _hydra_job())
        task = _further_task(environment)
        return _join(shared, task)._replace(formerly=shared.value) if task else shared
    if job := _platform_job(environment):
        return _join(job, _hydra_job())
    shared = _join(JobId("default", "no job ID was found", Source.COMMAND), _hydra_job())
    if key := command.key():
        own = JobId(key, "named by the script and its arguments", Source.COMMAND)
        return _join(own, _hydra_job())._replace(formerly=shared.value)
    return shared


def scheduled_job() -> str | None:
    """The platform's own ID, whatever names the job."""
    found = _platform_job({name: value for name, value in _environment().items() if "TORCHELASTIC" not in name})
    return found.value if found else None


def describe_scheduled_job() -> str | None:
    """Such as "SLURM 8841"."""
    environment = _environment()
    found = next((each for each in _PLATFORMS if each.key in environment and each.name != "torchrun"), None)
    task = found and _task(found, environment)
    return found and f"{found.name} {environment[found.key]}" + (f"_{task}" if task else "")


def folder_name(key: str) -> str:
    """A plain key is its own name. Any other gets one with "=" in it, which no plain key has."""
    if _PLAIN.fullmatch(key):
        return key
    readable = re.sub(r"[^A-Za-z0-9]+", "-", key).strip("-")[:64] or "id"
    return f"{readable}={hashlib.sha256(key.encode(errors='surrogatepass')).hexdigest()[:32]}"


def _join(*parts: JobId | None) -> JobId:
    found = [part for part in parts if part]
    sources = " and ".join(part.source for part in found)
    return JobId("-".join(part.value for part in found), sources, found[0].named_by)


def _environment() -> dict[str, str]:
    return {name: value.strip() for name, value in os.environ.items() if value.strip()}


def _platform_job(environment: Mapping[str, str]) -> JobId | None:
    for platform in _PLATFORMS:
        key = environment.get(platform.key)
        # Without --rdzv-id, torchrun has "none" or a UUID that is new at each launch. Spark gives every job "0".
        if key is None or (platform.name == "torchrun" and (key in ("none", "0") or _UUID.fullmatch(key))):
            continue
        if platform.name == "AWS Batch":
            key = key.partition("#")[0]  # The node of a multi-node job.
        if platform.prefix in environment:
            key = f"{environment[platform.prefix]}-{key}"
        if (task := _task(platform, environment)) is not None:
            key = f"{key}_{task}"
        return JobId(key, f"{platform.name}'s {platform.key}")
    return None


def _task(platform: _Platform, environment: Mapping[str, str]) -> str | None:
    task = environment.get(platform.task)
    is_no_array = platform.name == "LSF" and task == "0"
    tasks_train_together = platform.name == "GCP Batch" and "BATCH_HOSTS_FILE" in environment
    return None if is_no_array or tasks_train_together else task


def _array_task(environment: Mapping[str, str]) -> JobId | None:
    """One exported ID reaches every task of an array."""
    for platform in _PLATFORMS:
        if platform.key in environment:
            is_array = platform.name in ("SLURM", "LSF", "GCP Batch", "Vertex AI")
            task = _task(platform, environment) if is_array else None
            return None if task is None else JobId(f"task{task}", platform.task)
    return None


def _further_task(environment: Mapping[str, str]) -> JobId | None:
    """The nodes of one torchrun are one training, and any of them may get rank 0. Azure ML runs on Azure Batch."""
    if environment.get("GROUP_WORLD_SIZE", "1") != "1" or "AZUREML_RUN_ID" in environment or _array_task(environment):
        return None
    return next((JobId(f"task{environment[name]}", name) for name in _FURTHER_TASKS if name in environment), None)


def _sweep_run(environment: Mapping[str, str]) -> JobId | None:
    if "WANDB_SWEEP_ID" in environment and "WANDB_RUN_ID" in environment:
        return JobId(f"{environment['WANDB_SWEEP_ID']}-{environment['WANDB_RUN_ID']}", "the W&B sweep's run")
    return None


def _ray_trial() -> JobId | None:
    found = trials.ray_trial()
    return JobId(*found) if found else None


def _hydra_job() -> JobId | None:
    config = getattr(sys.modules.get("hydra.core.hydra_config"), "HydraConfig", None)
    if config and config.initialized() and getattr(config.get().mode, "name", "") == "MULTIRUN":
        return JobId(f"hydra{config.get().job.num}", "Hydra's job number")
    return None
