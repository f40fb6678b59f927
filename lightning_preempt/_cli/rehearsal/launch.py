"""One launch of the user's command: starts it, follows its ranks' traces, and kills all of it."""

import json
import os
import shutil
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import click
import psutil

from lightning_preempt._checks.plan import VARIABLE, Event, Plan
from lightning_preempt._cli.rehearsal import interrupts
from lightning_preempt._log import printable

# Given the environment, runs the script until the context ends. What it yields polls for the exit status.
Starter = Callable[[Mapping[str, str], Path], AbstractContextManager[Callable[[], int | None]]]

_POLL_SECONDS = 0.02
_STRAGGLER_SECONDS = 30.0  # For the ranks of a launcher that has gone on SIGTERM, as `ddp_spawn`'s does.
_JANITOR_SECONDS = 10.0
_OUTPUT_BYTES = 20_000


class CommandError(Exception):
    """The command gave nothing that could be judged."""

    def __init__(self, message: str, output: str = "") -> None:
        super().__init__(message)
        self.output = output


class NoCallbackError(CommandError):
    """The command reached no fit with a PreemptCheckpoint."""


@dataclass
class Trace:
    """What the ranks of one launch reported."""

    launched_at: float
    events: list[Event] = field(default_factory=list)

    def of_kind(self, kind: str, rank: int | None = None) -> list[Event]:
        return [event for event in self.events if event["kind"] == kind and rank in (None, event.get("rank"))]

    @property
    def start(self) -> Event:
        return self.of_kind("start", 0)[0]

    @property
    def end(self) -> Event:
        return self.of_kind("hold", 0)[0]

    @property
    def is_complete(self) -> bool:
        starts = self.of_kind("start", 0)
        return bool(starts) and len(self.of_kind("hold")) >= starts[0]["ranks"]


def launch(start: Starter, plan: Plan, environment: Mapping[str, str], on_step: Callable[[int], None]) -> Trace:
    """Returns once every rank has come to the end of `plan`, and has been killed there."""
    folder = Path(plan.folder)
    trace = Trace(time.time())
    shutil.rmtree(plan.machine, ignore_errors=True)
    plan.temporary.mkdir(parents=True)
    folder.mkdir()
    plan.write()
    offsets: dict[Path, int] = {}
    deadline = None
    with start(environment, folder / "output") as exit_status:
        while True:
            status = exit_status()  # First, so that no last event is missed.
            trace.events += (events := list(_new_events(folder, offsets)))
            for event in events:
                if event["kind"] == "batch" and event["rank"] == 0:
                    on_step(event["step"])
            if status is not None:
                deadline = deadline or time.monotonic() + _STRAGGLER_SECONDS * bool(trace.of_kind("signal"))
            if trace.is_complete or trace.of_kind("no callback") or (deadline and time.monotonic() >= deadline):
                break
            time.sleep(_POLL_SECONDS)
    plan.file.unlink()
    if trace.is_complete:
        return trace
    output = _last_lines(folder / "output")
    if trace.of_kind("no callback"):
        raise NoCallbackError(
            "The script's first fit has no PreemptCheckpoint. Add one, or set LIGHTNING_PREEMPT_DIRPATH.",
            output,
        )
    if status == 0 and not trace.events:
        raise NoCallbackError(
            "The command ended without a fit that has a PreemptCheckpoint, and without a PreemptLoop. Add one, and "
            "leave out fast_dev_run.",
            output,
        )
    raise CommandError(f"The command ended with status {status}.", output)


def command_starter(command: Sequence[str]) -> Starter:
    @contextmanager
    def start(environment: Mapping[str, str], output: Path) -> Iterator[Callable[[], int | None]]:
        process = None
        try:
            with output.open("wb") as file:
                # In a session of its own, so that Ctrl+C reaches only us.
                process = subprocess.Popen(
                    command, env=environment, stdin=subprocess.DEVNULL, stdout=file, stderr=file, start_new_session=True
                )
            yield process.poll
        except OSError as error:
            if process:
                raise
            raise CommandError(
                printable(f"Cannot run {command[0]}: {error.strerror}. Give the whole command, as in: python train.py")
            ) from None
        finally:
            with interrupts.deferred():
                _kill_all(process, environment[VARIABLE])

    return start


def _kill_all(root: "subprocess.Popen[bytes] | None", marker: str) -> None:
    """torchrun gives each rank a session, and a rank may outlive its parent. All have inherited our variable."""
    deadline = time.monotonic() + _JANITOR_SECONDS
    while found := _processes(root, marker):
        if time.monotonic() < deadline:
            found = [process for process in found if not _is_janitor(process)]
        for send in (psutil.Process.suspend, psutil.Process.kill):  # Or one might act on the death of another.
            for process in found:
                with suppress(psutil.Error):
                    send(process)
        if root:
            root.wait()
        time.sleep(_POLL_SECONDS)


def _is_janitor(process: psutil.Process) -> bool:
    """Such a helper frees the shared memory of the others once they are gone, and then ends by itself."""
    with suppress(psutil.Error):
        return any(name in word for word in process.cmdline() for name in ("torch_shm_manager", "resource_tracker"))
    return False


def _processes(root: "subprocess.Popen[bytes] | None", marker: str) -> list[psutil.Process]:
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            is_ours = (root and os.getsid(process.pid) == root.pid) or process.environ().get(VARIABLE) == marker
            if is_ours and process.status() != psutil.STATUS_ZOMBIE:
                process.send_signal(0)  # Raises for one that we may not end, and so would wait for forever.
                found += [process, *(each for each in process.children(recursive=True) if each not in found)]
    return found


def _new_events(folder: Path, offsets: dict[Path, int]) -> Iterator[Event]:
    for path in folder.glob("*.jsonl"):
        with path.open("rb") as file:
            file.seek(offsets.get(path, 0))
            *lines, unfinished = file.read().split(b"\n")
            offsets[path] = file.tell() - len(unfinished)
        yield from map(json.loads, lines)


def _last_lines(path: Path) -> str:
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - _OUTPUT_BYTES))
        text = click.unstyle(file.read().decode(errors="replace"))
    lines = (line.rstrip("\r").rpartition("\r")[2] for line in text.split("\n"))  # As a progress bar ends up.
    return "\n".join(printable(line.expandtabs()) for line in lines).strip()
