"""What the `rehearse` command and the script that it launches tell each other, through files in a scratch folder."""

import json
import os
import time
from pathlib import Path
from typing import Literal, NamedTuple, NoReturn, TypedDict

from lightning_preempt._checks.fingerprint import Fingerprint
from lightning_preempt._errors import ConfigurationError

VARIABLE = "LIGHTNING_PREEMPT_REHEARSAL"  # Private: the folder of one launch.
CREDENTIALS = "credentials"  # A pipe in the scratch folder, so that they never lie on a disk.
USUAL_STEPS = 40
MOST_STEPS = 1000
_HOLD_SECONDS = 120.0


class Interruption(NamedTuple):
    """A checkpoint once `batches` are done, and the signal that ends the attempt."""

    batches: int
    signal: Literal["SIGKILL", "SIGTERM"]
    place: str


class Event(TypedDict, total=False):
    """One line of a rank's trace."""

    kind: Literal["start", "batch", "validation", "warning", "signal", "hold", "no callback"]
    rank: int
    time: float
    step: int
    batches: int  # Done, over all epochs.
    ranks: int  # From here on, by kind.
    restoring_seconds: float
    validates: bool
    epoch: int
    has_epochs: bool
    ends_step: bool
    fingerprint: Fingerprint
    weights: dict[str, int]
    metrics: dict[str, str]
    text: str
    has_finished: bool
    saved: "SaveFigures"


class SaveFigures(TypedDict):
    """Of an attempt's last checkpoint."""

    step: int
    bytes: int
    stall_seconds: float
    durable_seconds: float


class Plan(NamedTuple):
    """What one launch is to do. It stops after `steps`, or once `batches` are done if that is given.

    With neither, it takes `USUAL_STEPS`, and more until it is past an epoch's end and a validation, up to `MOST_STEPS`.
    """

    folder: str
    store: str
    steps: int | None
    batches: int | None = None
    is_protected: bool = False  # Otherwise the callback only watches.
    interruption: Interruption | None = None

    @property
    def scratch(self) -> Path:
        """The whole rehearsal's."""
        return Path(self.folder).parent

    @property
    def machine(self) -> Path:
        """Takes the run's logs and `.ckpt` files. It is emptied for each launch, as a new machine would be."""
        return self.scratch / "machine"

    @property
    def temporary(self) -> Path:
        return self.machine / "tmp"

    @property
    def file(self) -> Path:
        return Path(self.folder, "plan.json")

    def write(self) -> None:
        self.file.write_text(json.dumps(self))

    def report(self, event: Event) -> None:
        with open(Path(self.folder, f"{os.getpid()}.jsonl"), "a") as trace:
            trace.write(json.dumps({**event, "time": time.time()}) + "\n")

    def hold(self) -> NoReturn:
        """Waits to be killed, so that nothing more of the script runs. Leaves by itself if the command has gone."""
        deadline = time.monotonic() + _HOLD_SECONDS
        while self.file.exists() and time.monotonic() < deadline:
            time.sleep(0.1)
        os._exit(1)


def current_plan() -> Plan | None:
    """`None` outside a rehearsal."""
    if not (folder := os.environ.get(VARIABLE)):
        return None
    try:
        plan = Plan(*json.loads(Path(folder, "plan.json").read_text()))
    except OSError:
        raise ConfigurationError(
            "This process belongs to a rehearsal that has ended, or that runs on another machine. Rehearse on one "
            f"machine, or unset {VARIABLE} for a real run."
        ) from None
    return plan._replace(interruption=plan.interruption and Interruption(*plan.interruption))
