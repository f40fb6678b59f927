"""When to save. No I/O, and no clock."""

import math

MIN_AUTOMATIC_SECONDS = 60.0
RETRY_SECONDS = 60.0  # After a failed save, whatever the cadence.
_ASSUMED_SECONDS_BETWEEN_PREEMPTIONS = 6 * 3600.0


def is_step_due(step: int, last_saved_step: int, every: int) -> bool:
    """By crossing a multiple, since a batch may take several optimizer steps."""
    return step // every > last_saved_step // every


def seconds_between_preemptions(trained_seconds: float, attempts: int) -> float:
    """This job's own mean, with one made-up attempt of six hours so that a new job has an estimate too."""
    return (trained_seconds + _ASSUMED_SECONDS_BETWEEN_PREEMPTIONS) / attempts


def slowdown(busy_seconds: float, busy_steps: int, idle_seconds: float, idle_steps: int) -> float:
    """The training time that an upload cost, by the pace of the steps during it and before it."""
    return max(0.0, busy_seconds - busy_steps * idle_seconds / idle_steps) if idle_steps else 0.0


def automatic_interval(cost_seconds: float, upload_seconds: float, between_preemptions: float) -> float:
    """Young and Daly's interval, which minimises the time lost to saves plus that lost to repeated work."""
    return max(math.sqrt(2 * cost_seconds * between_preemptions), upload_seconds, MIN_AUTOMATIC_SECONDS)
