"""python -m benchmarks [NAME ...]: runs each in a process of its own, and updates results.json and the charts."""

import json
import logging
import sys
import warnings
from functools import partial
from pathlib import Path

import tests.support.guard.sitecustomize  # noqa: F401  (before any cloud client)

from benchmarks import charts, fits, large_jobs, preemption, saves, tools, transfers, way_back  # isort: skip

RESULTS = Path(__file__).with_name("results.json")
BENCHMARKS = {
    "disk": transfers.disk,
    "stall": transfers.stall,
    "azurite": partial(transfers.behind_link, "azure"),
    "minio": partial(transfers.behind_link, "s3"),
    "memory-disk": partial(transfers.memory, "disk"),
    "memory-azurite": partial(transfers.memory, "azure"),
    "memory-minio": partial(transfers.memory, "s3"),
    "many-saves": transfers.many_saves,
    "scaling": transfers.scaling,
    "kept-checkpoints": fits.kept_checkpoints,
    "many-objects": large_jobs.many_objects,
    "fleet": large_jobs.fleet,
    "ranks": fits.traffic_of_ranks,
    "fine-tuning": fits.fine_tuning,
    "large-dataset": fits.large_dataset,
    "large-state": fits.large_state_of_data,
    "save-in-fit": saves.on_disk,
    "save-in-fit-large": saves.large_on_disk,
    "save-in-fit-cpu": saves.cpu_bound,
    "save-in-fit-azurite": partial(saves.on_azurite, gives_way=False),
    "save-in-fit-azurite-giving-way": partial(saves.on_azurite, gives_way=True),
    "stall-of-ranks": saves.stall_of_ranks,
    "idle-step": saves.idle_step,
    "resume-of-ranks": fits.resume_of_ranks,
    "overlap": way_back.overlap,
    "compile-cache": way_back.compile_cache,
    "whole-job": partial(preemption.whole_job, preemption.SMALL),
    "whole-job-large": partial(preemption.whole_job, preemption.LARGE),
    "step": partial(fits.step_overhead, ranks=1, pause=0),
    "agreement": partial(fits.step_overhead, ranks=2, pause=0),
    **{f"memory-{name}": partial(fits.sharded_memory, name) for name in ("fsdp2", "fsdp", "zero2", "zero3")},
    "loss-curve": charts.loss_curve,
}


def main(names):
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    if unknown := set(names) - BENCHMARKS.keys():
        sys.exit(f"No benchmark {', '.join(sorted(unknown))}. There are: {', '.join(BENCHMARKS)}.")
    results = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    for name in names or BENCHMARKS:
        results[name] = tools.in_own_process(BENCHMARKS[name])
        print(name, json.dumps(results[name]), flush=True)
        RESULTS.write_text(json.dumps(results, indent=1) + "\n")
    if {"disk", "azurite", "minio"} <= results.keys():
        charts.performance(results)


if __name__ == "__main__":
    main(sys.argv[1:])
