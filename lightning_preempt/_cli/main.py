"""The command line: arguments in, exit status out."""

import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click

from lightning_preempt._cli import display, pruning, timeline
from lightning_preempt._cli.files import Download
from lightning_preempt._cli.inventory import (
    find_checkpoints,
    find_damage,
    find_jobs,
    only_job,
    take_inventory,
)
from lightning_preempt._cli.rewind import Rewind
from lightning_preempt._errors import CheckpointNotFoundError, ConfigurationError, DamagedCheckpointError, PreemptError
from lightning_preempt._log import counted, printable
from lightning_preempt._manager.progress import lack_of_progress
from lightning_preempt._store.chunks import ChunkStore
from lightning_preempt._store.store import Store
from lightning_preempt._store.unexpanded import open_as_typed, refuse_unexpanded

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


def _on_store(command: Callable[..., None]) -> click.Command:
    url = click.argument("store", metavar="URL", callback=lambda _, __, text: open_as_typed(text, "URL"))
    return main.command()(url(click.option("--json", "as_json", is_flag=True, help="Print JSON.")(command)))


@_on_store
def ls(store: Store, as_json: bool) -> None:
    """List a job's checkpoints, or the jobs below a folder."""
    jobs = find_jobs(store)
    entries = take_inventory(*jobs.pop("")).entries if "" in jobs else []
    below: list[dict[str, Any]] = []
    for path, (job, history) in jobs.items():
        found = take_inventory(job, history)
        newest = found.entries[0].as_json() if found.entries else dict.fromkeys(("step", "epoch", "time"))
        newest.pop("milestone", None)
        totals = {"checkpoints": len(found.entries), "bytes": sum(entry.size for entry in found.entries)}
        state = "finished" if found.is_finished else "not finished"
        below.append({"job": path, **newest, "url": job.store.url, **totals, "state": state})
    checkpoints: list[dict[str, Any]] = [entry.as_json() for entry in entries]
    if as_json:
        display.as_json({"checkpoints": checkpoints, "jobs": below})
        return
    for rows, last in [(checkpoints, ["url"]), (below, ["checkpoints", "job"])]:
        if rows:
            cells = [
                [
                    r["step"],
                    r["epoch"],
                    display.size(r["bytes"]),
                    display.age(r["time"]),
                    display.state(r),
                    *map(r.get, last),
                ]
                for r in rows
            ]
            display.table(["step", "epoch", "size", "age", "state", *last], cells)
    if not checkpoints and not below:
        click.echo(f"{store} has no checkpoint yet.")


@_on_store
def status(store: Store, as_json: bool) -> None:
    """Show where a job stands, and how each of its attempts went."""
    job, history = only_job(store)
    inventory = take_inventory(job, history)
    attempts = history.recorded_attempts
    report = timeline.status(inventory, job.records(attempts), job.checks(attempts))
    report["no_progress"] = (
        None
        if inventory.is_finished
        else lack_of_progress(job, history, inventory.latest_training, inventory.passed_over())
    )
    (display.as_json if as_json else display.status)(report)


@_on_store
def verify(store: Store, as_json: bool) -> None:
    """Read every byte of one checkpoint, or of all below URL, and name each damaged file."""
    targets = find_checkpoints(store)
    results = list[dict[str, Any]]()
    with display.progress("Verifying", sum(sum(target.sizes.values()) for target in targets)) as advance:
        for target in targets:
            try:
                results.append({"url": target.folder.url, "damage": find_damage(target, advance)})
            except CheckpointNotFoundError:
                continue  # The running job has pruned it.
    if not results:
        raise CheckpointNotFoundError(f"{store} was pruned while it was being read. Try again.")
    if as_json:
        display.as_json(results)
    else:
        for result in results:
            click.echo(f"{'DAMAGED' if result['damage'] else 'ok':8}{printable(result['url'])}")
            for problem in result["damage"]:
                click.echo(f"{'':8}{problem}")
    if any(result["damage"] for result in results):
        raise SystemExit(EXIT_DAMAGE)


@_on_store
@click.argument("out", type=click.Path(dir_okay=False, path_type=Path))
@click.option("--force", is_flag=True, help="Replace OUT if it exists.")
@click.option("--prefix", help='Write only the weights under this prefix, such as "model.", and without it.')
@click.option("--no-weights-only", "runs_code", is_flag=True, help="Let the load run pickled code from the store.")
def export(store: Store, out: Path, force: bool, prefix: str | None, runs_code: bool, as_json: bool) -> None:
    """Write a checkpoint, or a job's newest valid one, to a .ckpt file, or its weights to a .safetensors file."""
    if out.suffix not in (".ckpt", ".safetensors") or ":/" in str(out):
        raise ConfigurationError("OUT must be a local file whose name ends in .ckpt or .safetensors.")
    refuse_unexpanded(out.parent, "OUT")
    if (out := out.expanduser()).exists() and not force:
        raise ConfigurationError(f"{printable(str(out))} exists. Pass --force to replace it.")
    from lightning_preempt._cli import export as exporting

    with _cleaning_up_on_sigterm(), display.progress("Fetching", None) as advance:
        source, omissions = exporting.export(store, out, prefix, weights_only=not runs_code, advance=advance)
    for omission in omissions:
        click.echo(f"Warning: {printable(omission)}", err=True)
    if as_json:
        display.as_json({"url": source.url, "out": str(out)})
    else:
        click.echo(f"Wrote {printable(str(out))} from {source}")


@_on_store
@click.argument("out", type=click.Path(file_okay=False, path_type=Path))
@click.option("--force", is_flag=True, help="Replace files in OUT that differ from the stored ones.")
def files(store: Store, out: Path, force: bool, as_json: bool) -> None:
    """Fetch the synced files of a job or of one of its checkpoints, such as its best models, into the folder OUT."""
    if ":/" in str(out):
        raise ConfigurationError("OUT must be a local folder.")
    refuse_unexpanded(out, "OUT")
    download = Download(store, out.expanduser(), force=force)
    total = sum(file.size for file in download.files.values())
    with _cleaning_up_on_sigterm(), display.progress("Fetching", total) as advance:
        damage = download.run(advance)
    fetched = [str(path) for path in download.files if path not in damage]
    if as_json:
        display.as_json({"url": download.folder.url, "files": fetched, "damaged": list(map(str, damage))})
    else:
        click.echo("".join(f"{printable(path)}\n" for path in fetched), nl=False)
        click.echo(f"Fetched {counted(len(fetched), 'file')} from {download.folder}")
    for other in download.other_trainings:
        click.echo(f"The job has another training. For its files, give {other}", err=True)
    for path, problem in damage.items():
        click.echo(f"Error: {printable(str(path))} is damaged in the store: {problem}.", err=True)
    if damage:
        raise SystemExit(EXIT_DAMAGE)


@_on_store
@click.option("--keep", type=click.IntRange(1), help="Spare this many of each job's newest checkpoints.")
@click.option("--older-than", metavar="AGE", help='Spare what is younger than this, such as "7d".')
@click.option("--finished", is_flag=True, help="Touch only finished jobs. Without --keep, delete them whole.")
@click.option("--delete-job", is_flag=True, help="Delete the job at URL whole, finished or not.")
@click.option("--milestones", is_flag=True, help="Do not spare those that keep_every_n_steps has kept.")
@click.option("--yes", is_flag=True, help="Delete. Without this, only show what would go.")
def prune(
    store: Store,
    keep: int | None,
    older_than: str | None,
    finished: bool,
    delete_job: bool,
    milestones: bool,
    yes: bool,
    as_json: bool,
) -> None:
    """Delete checkpoints at or below URL. A job's newest valid one goes only with the whole job."""
    seconds = None if older_than is None else pruning.parse_age(older_than)
    if delete_job == bool(keep or seconds or finished):
        raise ConfigurationError(
            "Say what to delete: --delete-job alone, or any of --keep, --older-than and --finished."
        )
    inventories = [
        take_inventory(*listed) for listed in ([only_job(store)] if delete_job else pruning.jobs_within(store))
    ]
    if delete_job:
        plans = [pruning.delete_job(inventories[0])]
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
        {
            "url": plan.inventory.job.folder(name).url,
            "step": name.step,
            "bytes": sum(plan.inventory.history.files[name].values()),
        }
        for plan in plans
        for name in plan.checkpoints
    ]
    folders = [plan.inventory.job.store for plan in plans if plan.is_whole_job]
    whole: list[dict[str, Any]] = [{"url": folder.url, "synced_bytes": ChunkStore(folder).size()} for folder in folders]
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
        display.table(["synced files", "whole job"], [[display.size(row["synced_bytes"]), row["url"]] for row in whole])
    what = f"{counted(len(doomed), 'checkpoint')} ({display.size(sum(row['bytes'] for row in doomed))})"
    what += f", and with them {counted(len(whole), 'whole job')}" if whole else ""
    gone = {row["url"] for row in doomed}
    if spared := sum(each.is_milestone and each.folder.url not in gone for job in inventories for each in job.entries):
        what += "" if milestones else f", sparing {counted(spared, 'milestone')} without --milestones"
    click.echo(f"Deleted {what}." if yes else f"Would delete {what}. Pass --yes to do it.")


@_on_store
@click.option("--to-step", "step", type=click.IntRange(0), required=True, help="0 starts the job over.")
@click.option("--yes", is_flag=True, help="Rewind. Without this, only show where the job would go on from.")
def rewind(store: Store, step: int, yes: bool, as_json: bool) -> None:
    """Make a job's next launch go on from its newest checkpoint at or before a step. It deletes nothing."""
    plan = Rewind(store, step)
    if yes:
        plan.carry_out()
    if as_json:
        display.as_json({"rewound": yes, "url": store.url, "resumes_from": plan.target and plan.target.as_json()})
        return
    where = f"go on from step {plan.target.name.step}, {plan.target.folder}" if plan.target else "start over"
    if yes:
        click.echo(f"The next launch of {store} will {where}\nIts other checkpoints stay until you prune them.")
    else:
        click.echo(f"The next launch of {store} would {where}\nPass --yes to do it.")


@main.command(context_settings={"allow_interspersed_args": False})
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
@click.option(
    "--steps", type=click.IntRange(2), help="Optimizer steps to compare. By default 40, or past an epoch's end."
)
@click.option("--store", metavar="URL", help="Keep the scratch job in a new folder there, to try that bucket too.")
@click.option("--json", "as_json", is_flag=True, help="Print only JSON on stdout.")
def rehearse(command: tuple[str, ...], steps: int | None, store: str | None, as_json: bool) -> None:
    """Prove that your own script resumes exactly: lightning-preempt rehearse -- python train.py ARGS

    Runs COMMAND undisturbed twice, then kills and reruns it, and compares every step. It uses a scratch store, and
    leaves the real job alone.

    Exit status: 0 exact, 1 inexact or not reproducible, 5 the command failed, 6 it has no callback.
    """
    from lightning_preempt._cli.rehearsal.command import rehearse_command

    if store:
        refuse_unexpanded(store, "--store")
    raise SystemExit(rehearse_command(command, steps, store, as_json=as_json))


@main.command()
@click.option("--dirpath", metavar="URL", help="Where to keep the checkpoints. By default, a temporary folder.")
@click.option("--devices", type=click.IntRange(1, 8), default=1, show_default=True, help="CPU ranks under DDP.")
def demo(dirpath: str | None, devices: int) -> None:
    """Kill a training job twice, damage a checkpoint, and compare the result with an undisturbed run's."""
    from lightning_preempt._cli.demo import run_demo

    if dirpath:
        refuse_unexpanded(dirpath, "--dirpath")
    if not run_demo(dirpath, devices):
        raise SystemExit(EXIT_DAMAGE)
