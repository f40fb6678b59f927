"""The course of a rehearsal, and what it finds."""

import itertools
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from lightning_preempt._checks import causes
from lightning_preempt._checks.plan import Interruption, Plan, SaveFigures
from lightning_preempt._cli.rehearsal import places
from lightning_preempt._cli.rehearsal.comparison import Difference, Reference
from lightning_preempt._cli.rehearsal.launch import CommandError, Starter, Trace, launch
from lightning_preempt._cli.rehearsal.scratch import Scratch
from lightning_preempt._log import counted, listed

Verdict = Literal["exact", "incomplete", "inexact", "not reproducible", "failed", "no callback"]
Progress = Callable[[str], AbstractContextManager[Callable[[int], None]]]  # Given a launch's title, takes its steps.


class Resume(NamedTuple):
    """One interruption, and the attempt after it."""

    signal: str
    place: str
    step: int
    restoring_seconds: float  # From `setup`.
    restart_seconds: float  # From the launch.


@dataclass
class Result:
    """Filled in as the rehearsal goes."""

    verdict: Verdict = "exact"
    steps: int = 0
    ranks: int = 0
    resumes: list[Resume] = field(default_factory=list)
    saves: list[SaveFigures] = field(default_factory=list)
    difference: Difference | None = None
    notes: list[str] = field(default_factory=list)
    error: str | None = None
    output: str | None = None


class Rehearsal:
    """Call `run` once. If that raises, `result` has what was found until then."""

    def __init__(self, start: Starter, scratch: Scratch, steps: int | None, progress: Progress) -> None:
        self._start = start
        self._scratch = scratch
        self._steps = steps
        self._progress = progress
        self._numbers = itertools.count(1)
        self.result = Result()

    def run(self) -> None:
        result = self.result
        reference = Reference(calm := self._launch("Undisturbed"))
        batches = calm.of_kind("batch", 0)
        validated = {event["batches"] for event in calm.of_kind("validation", 0)}
        result.steps = sum(event["ends_step"] for event in batches)
        result.ranks = calm.start["ranks"]
        if not (interruptions := places.choose(batches, validated) if batches else []):
            raise CommandError(f"The script trains {counted(result.steps, 'step')}: too few to interrupt it.")
        if difference := reference.learn(self._launch("Undisturbed again")):
            result.verdict = "not reproducible"
            result.difference = difference
            return
        if difference := self._interrupt_and_compare(reference, interruptions):
            result.verdict = "inexact"
            result.difference = difference
        if fields := sorted(reference.volatile_fields):
            result.notes.append(
                f"Left out {listed(fields, separator=', ')}: it never repeats, and had no effect. Name it in "
                "exclude_state=, or a resume after SIGTERM will warn of it."
            )
        missed = ["an epoch's end"] * (batches[0]["has_epochs"] and batches[0]["epoch"] == batches[-1]["epoch"])
        missed += ["a validation"] * (calm.start["validates"] and not validated and not calm.end["has_finished"])
        if missed and not difference:
            if self._steps is None and not calm.end["has_finished"]:
                result.verdict = "incomplete"
            result.notes.append(
                f"These steps did not reach {' or '.join(missed)}. To rehearse that, raise --steps or shorten "
                "the epoch, as with the Trainer's limit_train_batches."
            )

    def _interrupt_and_compare(self, reference: Reference, interruptions: list[Interruption]) -> Difference | None:
        # One more where the script ends by itself, which a resumed one must do too.
        result = self.result
        batches = reference.trace.end["batches"] + reference.trace.end["has_finished"]
        for earlier, coming in itertools.pairwise([None, *interruptions, None]):
            title = f"until {coming.signal} {coming.place}" if coming else "to the end"
            trace = self._launch(f"{'Resumed' if earlier else 'Protected'}, {title}", batches, coming)
            result.notes += [event["text"] for event in trace.of_kind("warning") if event["text"] not in result.notes]
            if earlier:
                start = trace.start
                expected = result.saves[-1]["step"] if result.saves else None
                seconds = start["restoring_seconds"], start["time"] - trace.launched_at
                result.resumes.append(Resume(earlier.signal, earlier.place, start["step"], *seconds))
                if start["step"] != expected:
                    saved = "nothing was saved" if expected is None else f"step {expected} was saved"
                    detail = f"it began at step {start['step']}, and {saved}"
                    return Difference(start["step"] + 1, "resume", 0, detail, causes.OF_NO_RESUME)
            if "saved" in trace.end:
                result.saves.append(trace.end["saved"])
            if difference := reference.difference(trace, is_resumed=earlier is not None):
                return difference
            if names := sorted(reference.other_metrics(trace)):
                note = f"In a validation, {listed(names, separator=', ')} had other values than when undisturbed."
                result.notes += [note] * (note not in result.notes)
        return reference.other_length(trace)

    def _launch(self, title: str, batches: int | None = None, interruption: Interruption | None = None) -> Trace:
        number = next(self._numbers)
        scratch = self._scratch
        folder = str(scratch.folder / f"launch{number}")
        plan = Plan(folder, scratch.store, self._steps, batches, batches is not None, interruption)
        with self._progress(f"{number}. {title}") as on_step:
            return launch(self._start, plan, scratch.environment(plan), on_step)
