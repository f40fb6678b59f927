"""Finds the first step at which a launch departs from the undisturbed run. No I/O."""

from typing import NamedTuple

from lightning_preempt._checks import causes
from lightning_preempt._checks.fingerprint import Match, Quantity, compare
from lightning_preempt._checks.plan import Event
from lightning_preempt._cli.rehearsal.launch import Trace
from lightning_preempt._log import listed

_OF_OTHER_LENGTH = "training stops by the clock, or by state in a global, a closure or a class attribute"


class Difference(NamedTuple):
    """Where two launches part."""

    step: int
    quantity: str
    rank: int
    detail: str
    cause: str


class Reference:
    """The first undisturbed run. `learn` takes the second."""

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self._batches = {(event["batches"], event["rank"]): event for event in trace.of_kind("batch")}
        self._metrics = {event["batches"]: dict(event["metrics"]) for event in trace.of_kind("validation", 0)}
        self.volatile_fields: set[str] = set()

    def learn(self, repeat: Trace) -> Difference | None:
        """What never repeats and has no effect, such as a time in the batch or among the metrics, is left out."""
        for start in repeat.of_kind("start"):
            if names := _other_weights(self.trace.of_kind("start", start["rank"])[0], start):
                cause = causes.of_other_start(self.trace.of_kind("batch")[0]["fingerprint"])
                return Difference(start["step"], "starting weights", start["rank"], names, cause)
        if difference := self._first_difference(repeat, allowed=Match.NO_EFFECT) or self.other_length(repeat):
            return difference
        for event in repeat.of_kind("batch"):
            old, new = (each["fingerprint"].get("batch", {}) for each in (self._before(event), event))
            self.volatile_fields |= {
                name for key, name in old.get("names", {}).items() if old["fields"][key] != new["fields"].get(key)
            }
        for batch in (event["fingerprint"].get("batch", {}) for event in self._batches.values()):
            for key, name in batch.get("names", {}).items():
                if name in self.volatile_fields:
                    batch["fields"][key] = []
        for name in self.other_metrics(repeat):
            for metrics in self._metrics.values():
                metrics.pop(name, None)
        return None

    def difference(self, attempt: Trace, *, is_resumed: bool) -> Difference | None:
        found = self._first_difference(attempt, allowed=Match.EXACT, is_resumed=is_resumed)
        return found._replace(cause=causes.OF_SAVING) if found and not is_resumed else found

    def other_length(self, trace: Trace) -> Difference | None:
        """For a launch that was let run to the end."""
        expected = self.trace.end
        end = trace.end
        if end["batches"] == expected["batches"]:
            return None
        detail = f"it ended after {end['batches']} batches and not {expected['batches']}"
        return Difference(min(end["step"], expected["step"]) + 1, "length", 0, detail, _OF_OTHER_LENGTH)

    def other_metrics(self, trace: Trace) -> set[str]:
        return {
            name
            for event in trace.of_kind("validation", 0)
            for name, value in self._metrics.get(event["batches"], {}).items()
            if event["metrics"].get(name) != value
        }

    def _before(self, event: Event) -> Event:
        return self._batches[event["batches"], event["rank"]]

    def _first_difference(self, trace: Trace, allowed: Match, *, is_resumed: bool = False) -> Difference | None:
        found = []
        for event in trace.of_kind("batch"):
            if (event["batches"], event["rank"]) not in self._batches:
                continue
            before = self._before(event)
            old = before["fingerprint"]
            new = event["fingerprint"]
            names = _other_weights(before, event)
            first = next((finding for finding in compare(old, new) if finding.match > allowed), None)
            if first or names:
                quantity = first.quantity if first else Quantity.UPDATE
                cause = causes.after_resume(quantity, old, new) if is_resumed else causes.between_runs(quantity, new)
                cause = causes.OF_ROUNDING if first and first.match is Match.ROUNDING else cause
                detail = first.detail if first and quantity is not Quantity.UPDATE else names
                step = int(old.get("counters", {}).get("global_step", event["step"] - 1)) + 1
                difference = Difference(step, quantity.label, event["rank"], detail, cause)
                found.append((event["batches"], quantity, difference))
        return min(found)[-1] if found else None


def _other_weights(before: Event, now: Event) -> str:
    old = before["weights"]
    new = now["weights"]
    return listed([name for name in {**old, **new} if old.get(name) != new.get(name)], 3, ", ")
