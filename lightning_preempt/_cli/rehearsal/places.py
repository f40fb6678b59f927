"""Chooses where to interrupt, from what an undisturbed run did."""

from collections.abc import Collection, Sequence
from itertools import pairwise

from lightning_preempt._checks.plan import Event, Interruption


def choose(batches: Sequence[Event], validated: Collection[int]) -> list[Interruption]:
    """In their order in the run. Each has at least one batch after it. `validated` counts batches, as the events do."""
    steps = [(now["batches"], now["epoch"] != later["epoch"]) for now, later in pairwise(batches) if now["ends_step"]]
    within = [done for done, ends_epoch in steps if not ends_epoch and done not in validated]
    ends = [done for done, ends_epoch in steps if ends_epoch]
    chosen: dict[int, Interruption] = {}

    def add(among: Sequence[int], share: float, interruption: Interruption) -> None:
        if free := [done for done in among if done not in chosen]:
            done = free[int(share * (len(free) - 1))]
            chosen[done] = interruption._replace(batches=done)

    add(within, 0.25, Interruption(0, "SIGKILL", "in mid-epoch"))
    add(within, 0.8, Interruption(0, "SIGTERM", "in mid-epoch"))  # Late, for state that an earlier epoch has set.
    last_step = [done for (done, _), (later, _) in pairwise(steps) if later in ends and done in within]
    add(last_step, 0, Interruption(0, "SIGKILL", "before an epoch's last step"))
    add(ends, 0, Interruption(0, "SIGKILL", "at an epoch's start"))
    # A job saves before the first validation of an attempt. It lets a later one run out, if it knows it to be short.
    validations = [Interruption(done, "SIGTERM", "before a validation") for done in sorted(validated)[:1]]
    if not (validations := [each for each in validations if each.batches < batches[-1]["batches"]]) and not within:
        add(ends, 1, Interruption(0, "SIGTERM", "at an epoch's start"))
    return sorted([*validations, *chosen.values()], key=lambda each: each.batches)
