"""The command line: arguments in, exit status out."""

import inspect
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import click

from lightning_preempt._cli import display, listing, pruning
from lightning_preempt._cli import status as reports
from lightning_preempt._cli.files import Download, SyncedFiles
from lightning_preempt._cli.health import STATES
from lightning_preempt._cli.inventory import (
    find_checkpoints,
    find_damage,
    find_jobs,
    for_each_job,
    only_job,
    take_inventory,
)
from lightning_preempt._cli.rewind import Rewind
from lightning_preempt._errors import CheckpointNotFoundError, ConfigurationError, DamagedCheckpointError, PreemptError
from lightning_preempt._log import counted, printable
from lightning_preempt._store.store import Store
from lightning_preempt._store.unexpanded import open_as_typed, refuse_unexpanded
from lightning_preempt._waits import Wait

EXIT_DAMAGE = 1
_EXIT_CODES = {DamagedCheckpointError: EXIT_DAMAGE, ConfigurationError: 2, CheckpointNotFoundError: 4}
_EXIT_OTHER = 3


class _Commands(click.Group):
    """A user's mistake, or the store's, gets a message and no traceback."""

    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except PreemptError as error:
            click.echo(f"Error: {error}", err=True)
            ctx.exit(_EXIT_CODES.get(type(error), _EXIT_OTHER))


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="lightning-preempt")
def main() -> None:
    """Look at and use the checkpoints that PreemptCheckpoint has stored.

    Credentials come from the environment and from fsspec's configuration, as they do for the callback.

    Exit status: 0 done, 1 damage, 2 wrong usage, 3 the store or the format cannot be used, 4 nothing found.
    """


@contextmanager
def _cleaning_up_on_sigterm() -> Iterator[None]:
    before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


def _command(*examples: str, **settings: Any) -> Callable[[Callable[..., None]], click.Command]:
    """The list of commands shows each one's whole first line."""

    def register(function: Callable[..., None]) -> click.Command:
        summary = inspect.cleandoc(function.__doc__ or "").partition("\n")[0]
        epilog = "\b\nExample:\n" + "\n".join(f"  lightning-preempt {each}" for each in examples)
        return main.command(short_help=summary, epilog=epilog, **settings)(function)

    return register


def _on_store(*examples: str) -> Callable[[Callable[..., None]], click.Command]:
    url = click.argument("store", metavar="URL", callback=lambda _, __, text: open_as_typed(text, "URL"))
    as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
    return lambda function: _command(*examples)(url(as_json(function)))


@_on_store("ls s3://my-bucket/runs", "ls s3://my-bucket/runs/8841")
def ls(store: Store, as_json: bool) -> None:
    """List a job's checkpoints, or the jobs below a folder.

    Sizes include the synced files. "best" is ModelCheckpoint's best file, with its score.
    """
    jobs = find_jobs(store)
    checkpoints = [entry.as_json() for entry in take_inventory(*jobs.pop("")).entries] if "" in jobs else []
    rows = for_each_job(listing.of_job, list(jobs.values()))
    below = [{"job": path, **row} for path, row in zip(jobs, rows, strict=True)]
    if as_json:
        display.as_json({"checkpoints": checkpoints, "jobs": below})
    elif checkpoints or below:
        listing.show(checkpoints, ["url"])
        listing.show(below, ["checkpoints", "job"])
    else:
        click.echo(f"{store} has no checkpoint yet.")


@_on_store("status s3://my-bucket/runs/8841", "status s3://my-bucket/runs --state hung --state failed --since 2d")
@click.option("--state", "states", type=click.Choice(STATES), multiple=True, help="Only jobs in this state.")
@click.option("--match", "pattern", metavar="GLOB", help='Only jobs with such a path below URL, as in "sweep-*".')
@click.option("--since", metavar="AGE", help='Only jobs that have given a sign of life in this time, such as "2d".')
def status(store: Store, states: tuple[str, ...], pattern: str | None, since: str | None, as_json: bool) -> None:
    """Show how a job stands and why, or every job below a folder.

    For one job it gives each attempt, and the last error. For a folder it gives a row for each job, those that need a
    person first.
    """
    earliest = time.time() - pruning.parse_age(since, "--since") if since else None
    jobs = find_jobs(store)
    if "" in jobs and not (states or pattern or since):
        report = reports.details(take_inventory(*jobs[""]))
        (display.as_json if as_json else reports.show_job)(report)
        return
    jobs = {path: listed for path, listed in jobs.items() if fnmatchcase(path, pattern or "*")}
    found = for_each_job(reports.overview, list(jobs.values()))
    rows = [{"job": path or ".", **row} for path, row in zip(jobs, found, strict=True)]
    rows = [row for row in rows if not states or row["state"] in states]
    rows = sorted((row for row in rows if not earliest or (row["last_sign_time"] or 0) > earliest), key=reports.urgency)
    if as_json:
        display.as_json({"jobs": rows})
    else:
        reports.show_fleet(rows)


@_on_store("verify s3://my-bucket/runs/8841")
def verify(store: Store, as_json: bool) -> None:
    """Read every byte at or below URL, and name each damaged file."""
    targets = find_checkpoints(store)
    synced = {target.job.store.url: sum(target.chunks.values()) for target in targets if target.job}
    total = sum(sum(target.sizes.values()) for target in targets) + sum(synced.values())
    results = list[dict[str, Any]]()
    whole = set[str]()
    with Wait("Verifying", total).shown() as advance:
        for target in targets:
            with suppress(CheckpointNotFoundError):  # The running job has pruned it.
                results.append({"url": target.folder.url, "damage": find_damage(target, advance, whole)})
    if not results:
        raise CheckpointNotFoundError(f"{store} was pruned while it was being read. Try again.")
    if as_json:
        display.as_json(results)
    else:
        for result in results:
            click.echo(f"{'DAMAGED' if result['damage'] else 'ok':8}{printable(result['url'])}")
            for problem in result["damage"]:
                click.echo(f"{'':8}{problem}")
        with_files = " with their synced files" * any(synced.values())
        click.echo(f"{counted(len(results), 'checkpoint')}, {display.size(total)}{with_files}.")
    if any(result["damage"] for result in results):
        raise SystemExit(EXIT_DAMAGE)


@_on_store(
    "export s3://my-bucket/runs/8841 model.ckpt", "export s3://my-bucket/runs/8841 model.safetensors --prefix model."
)
@click.argument("out", type=click.Path(dir_okay=False, path_type=Path))
@click.option("--force", is_flag=True, help="Replace OUT if it exists.")
@click.option("--prefix", help='Write only the weights under this prefix, such as "model.", and without it.')
@click.option("--step", type=click.IntRange(0), help="Take the job's checkpoint of this step.")
@click.option("--best", is_flag=True, help="Take ModelCheckpoint's best file.")
@click.option("--dtype", type=click.Choice(["float32", "bfloat16", "float16"]), help="Cast the floating-point weights.")
@click.option("--no-weights-only", "runs_code", is_flag=True, help="Let the load run pickled code from the store.")
def export(store: Store, out: Path, force: bool, runs_code: bool, as_json: bool, **selection: Any) -> None:
    """Write a checkpoint as a .ckpt file, or its weights as .safetensors.

    A job's URL means its newest valid checkpoint.
    """
    if out.suffix not in (".ckpt", ".safetensors") or ":/" in str(out):
        raise ConfigurationError("OUT must be a local file whose name ends in .ckpt or .safetensors.")
    if selection["best"] and selection["step"] is not None:
        raise ConfigurationError("Give --best or --step, not both.")
    refuse_unexpanded(out.parent, "OUT")
    if os.path.exists(out := out.expanduser()) and not force:
        raise ConfigurationError(f"{printable(str(out))} exists. Pass --force to replace it.")
    from lightning_preempt._cli import export as exporting

    with _cleaning_up_on_sigterm():
        source, omissions = exporting.export(store, out, exporting.Selection(**selection), weights_only=not runs_code)
    for omission in omissions:
        click.echo(f"Warning: {printable(omission)}", err=True)
    if as_json:
        display.as_json({"url": source, "out": str(out)})
    else:
        click.echo(f"Wrote {printable(str(out))} from {printable(source)}")


@_on_store("files s3://my-bucket/runs/8841", "files s3://my-bucket/runs/8841 out/ --match '*.csv'")
@click.argument("out", type=click.Path(file_okay=False, path_type=Path), required=False)
@click.option("--match", "pattern", metavar="GLOB", default="*", help="Only files with such a name, or path in OUT.")
@click.option("--force", is_flag=True, help="Replace files in OUT that differ from the stored ones.")
def files(store: Store, out: Path | None, pattern: str, force: bool, as_json: bool) -> None:
    """List a job's synced files, such as its best models, or fetch them into OUT."""
    synced = SyncedFiles(store, pattern)
    others = "".join(f"The job has another training. For its files, give {each}\n" for each in synced.other_trainings)
    if out is None:
        sizes = {str(path): file.size for path, file in synced.files.items()}
        if as_json:
            display.as_json({"url": synced.folder.url, "bytes": sizes})
        else:
            display.table(["size", "file"], [[display.size(size), path] for path, size in sizes.items()])
        click.echo(others, nl=False, err=True)
        return
    if ":/" in str(out):
        raise ConfigurationError("OUT must be a local folder.")
    refuse_unexpanded(out, "OUT")
    download = Download(synced, out.expanduser(), force=force)
    total = sum(file.size for file in download.files.values())
    with _cleaning_up_on_sigterm(), Wait("Fetching", total).shown() as advance:
        damage = download.run(advance)
    fetched = [str(path) for path in download.files if path not in damage]
    if as_json:
        display.as_json({"url": download.folder.url, "files": fetched, "damaged": list(map(str, damage))})
    else:
        click.echo("".join(f"{printable(path)}\n" for path in fetched), nl=False)
        click.echo(f"Fetched {counted(len(fetched), 'file')} from {download.folder}")
    click.echo(others, nl=False, err=True)
    for path, problem in damage.items():
        click.echo(f"Error: {printable(str(path))} is damaged in the store: {problem}.", err=True)
    if damage:
        raise SystemExit(EXIT_DAMAGE)


@_on_store(
    "prune s3://my-bucket/runs --keep 1 --finished", "prune s3://my-bucket/runs --abandoned --older-than 30d --yes"
)
@click.option("--keep", type=click.IntRange(1), help="Spare this many of each job's newest checkpoints.")
@click.option("--older-than", metavar="AGE", help='Spare what is younger than this, such as "7d".')
@click.option("--finished", is_flag=True, help="Touch only finished jobs. Without --keep, delete them whole.")
@click.option("--abandoned", is_flag=True, help="Delete whole unfinished jobs that have been silent for --older-than.")
@click.option("--delete-job", is_flag=True, help="Delete the job at URL whole, finished or not.")
@click.option("--milestones", is_flag=True, help="Do not spare those that keep_every_n_steps has kept.")
@click.option("--yes", is_flag=True, help="Delete. Without this, only show what would go.")
def prune(
    store: Store,
    keep: int | None,
    older_than: str | None,
    finished: bool,
    abandoned: bool,
    delete_job: bool,
    milestones: bool,
    yes: bool,
    as_json: bool,
) -> None:
    """Delete old checkpoints or whole jobs, after a preview.

    A job's newest valid checkpoint goes only with the whole job.
    """
    seconds = None if older_than is None else pruning.parse_age(older_than)
    if delete_job == bool(keep or seconds or finished or abandoned):
        raise ConfigurationError(
            "Say what to delete: --delete-job alone, or any of --keep, --older-than and --finished."
        )
    if abandoned and (keep or finished or not seconds):
        raise ConfigurationError("--abandoned needs --older-than, and goes with neither --keep nor --finished.")
    inventories = for_each_job(lambda each: each, [only_job(store)] if delete_job else pruning.jobs_within(store))
    if delete_job:
        plans = [pruning.delete_job(inventories[0])]
    elif abandoned and seconds:
        plans = pruning.delete_abandoned(inventories, seconds, milestones=milestones)
    elif finished and keep is None:
        plans = pruning.delete_finished(inventories, seconds, milestones=milestones)
    else:
        plans = [
            pruning.thin_out(each, keep, seconds, milestones=milestones)
            for each in inventories
            if each.is_finished or not finished
        ]
    plans = pruning.with_interrupted(plans, inventories)
    doomed: list[dict[str, Any]] = [
        {"url": plan.inventory.job.folder(name).url, "step": name.step, "bytes": size}
        for plan in plans
        for name, size in plan.sizes().items()
    ]
    whole: list[dict[str, Any]] = [
        {"url": plan.inventory.job.store.url, "bytes": plan.size, "synced_bytes": sum(plan.inventory.chunks.values())}
        for plan in plans
        if plan.is_whole_job
    ]
    if yes:
        pruning.carry_out(plans)
    if as_json:
        display.as_json({"deleted": yes, "checkpoints": doomed, "jobs": whole})
        return
    if doomed:
        display.table(
            ["step", "size", "url"], [[row["step"], display.size(row["bytes"]), row["url"]] for row in doomed]
        )
    if whole:
        display.table(["size", "whole job"], [[display.size(row["bytes"]), row["url"]] for row in whole])
    what = f"{counted(len(doomed), 'checkpoint')} ({display.size(sum(plan.size for plan in plans))})"
    what += f", and with them {counted(len(whole), 'whole job')}" if whole else ""
    gone = {row["url"] for row in doomed}
    if spared := sum(each.is_milestone and each.folder.url not in gone for job in inventories for each in job.entries):
        what += "" if milestones else f", sparing {counted(spared, 'milestone')} without --milestones"
    click.echo(f"Deleted {what}." if yes else f"Would delete {what}. Pass --yes to do it.")


@_on_store("rewind s3://my-bucket/runs/8841 --to-step 12000 --yes")
@click.option("--to-step", "step", type=click.IntRange(0), required=True, help="0 starts the job over.")
@click.option("--yes", is_flag=True, help="Rewind. Without this, only show where the job would go on from.")
def rewind(store: Store, step: int, yes: bool, as_json: bool) -> None:
    """Make a job's next launch go on from an earlier step.

    It takes the newest checkpoint at or before that step, and deletes nothing.
    """
    plan = Rewind(store, step)
    if yes:
        plan.carry_out()
    if as_json:
        display.as_json({"rewound": yes, "url": store.url, "resumes_from": plan.target and plan.target.as_json()})
        return
    where = f"go on from step {plan.target.name.step}, {plan.target.folder}" if plan.target else "start over"
    if plan.target and plan.target.is_set_aside:
        where += "\nAn earlier rewind had set that checkpoint aside, so it lacks what was trained since."
    if yes:
        click.echo(f"The next launch of {store} will {where}\nIts other checkpoints stay until you prune them.")
    else:
        click.echo(f"The next launch of {store} would {where}\nPass --yes to do it.")


@_command("rehearse -- python train.py --rate 0.01", context_settings={"allow_interspersed_args": False})
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
@click.option(
    "--steps", type=click.IntRange(2), help="Optimizer steps to compare. By default 40, or past an epoch's end."
)
@click.option("--store", metavar="URL", help="Keep the scratch job in a new folder there, to try that bucket too.")
@click.option("--json", "as_json", is_flag=True, help="Print only JSON on stdout.")
def rehearse(command: tuple[str, ...], steps: int | None, store: str | None, as_json: bool) -> None:
    """Prove that your own script resumes exactly.

    Runs COMMAND undisturbed twice, then kills and reruns it, and compares every step. It uses a scratch store, and
    leaves the real job alone.

    Exit status: 0 exact, 1 inexact or not reproducible, 5 the command failed, 6 it has no callback.
    """
    from lightning_preempt._cli.rehearsal.command import rehearse_command

    if store:
        refuse_unexpanded(store, "--store")
    raise SystemExit(rehearse_command(command, steps, store, as_json=as_json))


@_command("demo --devices 2")
@click.option("--dirpath", metavar="URL", help="Where to keep the checkpoints. By default, a temporary folder.")
@click.option("--devices", type=click.IntRange(1, 8), default=1, show_default=True, help="CPU ranks under DDP.")
def demo(dirpath: str | None, devices: int) -> None:
    """Kill a small job twice, damage a checkpoint, and compare with a calm run."""
    from lightning_preempt._cli.demo import run_demo

    if dirpath:
        refuse_unexpanded(dirpath, "--dirpath")
    if not run_demo(dirpath, devices):
        raise SystemExit(EXIT_DAMAGE)
