"""A few numbers about one training step, and the comparison of two such records."""

import enum
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypedDict

from lightning_preempt._log import listed

VERSION = 1  # Raise it when any digest changes. Fingerprints of another version are not compared.
TIGHT_TOLERANCE = 1e-4
_SKETCH_TOLERANCE = 3e-5
_SMALLEST_LOSS = 0.01  # A smaller one may be a difference of larger terms, and have their rounding.


class BatchDigest(TypedDict, total=False):
    """A batch by its fields, such as `batch.image`, each under a digest of its name."""

    fields: dict[str, list[str]]  # The digests of its floats, and of all else. Empty for an excluded field.
    sketch: list[float]  # Two sums over all floats, which rounding hardly moves.
    names: dict[str, str]  # Never stored, since a key may be part of a sample.


class Fingerprint(TypedDict, total=False):
    """One rank's next batch, and from `losses` on what training did with it."""

    batch: BatchDigest
    counters: dict[str, float]
    rates: list[float]
    generators: dict[str, str]
    choices: dict[str, str]  # What the user may change on purpose between attempts.
    hardware: str
    is_seeded: bool
    is_deterministic: bool
    losses: list[float]
    tolerance: float  # The relative error that other kernels may cause at this precision.
    update: list[list[float]]  # For a sample of the weights: the change, and the spacing of floats there.
    untouched: str  # A digest of which parameters the step has left alone.
    weights: str  # A digest of many more, after the step.


class Quantity(enum.IntEnum):
    """What is compared. A difference in one may cause differences in those after it."""

    DATA = 1
    COUNTERS = 2
    LOSS = 3
    RATES = 4
    UPDATE = 5

    @property
    def label(self) -> str:
        return ("data", "counters", "loss", "learning rate", "weights")[self - 1]


class Match(enum.IntEnum):
    """How well two values agree."""

    EXACT = 0
    NO_EFFECT = 1  # Some fields of the batch are others, such as a timestamp, and the step was the same.
    ROUNDING = 2
    DIFFERENT = 3


class Finding(NamedTuple):
    """The comparison of one quantity."""

    quantity: Quantity
    match: Match
    detail: str = ""


def compare(before: Fingerprint, now: Fingerprint) -> list[Finding]:
    """One finding for each quantity that both have, in their order."""
    findings = {finding.quantity: finding for finding in _compare(before, now)}
    data, loss, update = (findings.get(each) for each in (Quantity.DATA, Quantity.LOSS, Quantity.UPDATE))
    is_same_step = loss and loss.match is Match.EXACT and not (update and update.match is Match.DIFFERENT)
    if data and data.match is not Match.EXACT and is_same_step and _shares_a_field(before["batch"], now["batch"]):
        findings[Quantity.DATA] = data._replace(match=Match.NO_EFFECT)
    return list(findings.values())


def moved_generators(before: Fingerprint, now: Fingerprint) -> list[str]:
    """No fault in itself, since another thread may draw from a generator that training never uses."""
    earlier = before.get("generators", {})
    return [name for name, state in now.get("generators", {}).items() if earlier.get(name, state) != state]


def _compare(before: Fingerprint, now: Fingerprint) -> Iterator[Finding]:
    if before.get("batch", {}).get("fields") and "batch" in now:
        yield _compare_batches(before["batch"], now["batch"])
    if "counters" in before and "counters" in now:
        old = before["counters"]
        new = now["counters"]
        changes = [_was(name, old.get(name, 0), new.get(name, 0)) for name in {**old, **new}]
        detail = listed(list(filter(None, changes)))
        yield Finding(Quantity.COUNTERS, Match.DIFFERENT if detail else Match.EXACT, detail)
    tolerance = _tolerance(before, now)
    if before.get("losses") and "losses" in now:
        yield _compare_numbers(Quantity.LOSS, before["losses"], now["losses"], tolerance, _SMALLEST_LOSS)
    if before.get("rates") and "rates" in now:
        yield _compare_numbers(Quantity.RATES, before["rates"], now["rates"], 1e-6, 0.0)
    if before.get("untouched", now.get("untouched")) != now.get("untouched", before.get("untouched")):
        yield Finding(Quantity.UPDATE, Match.DIFFERENT, "other parameters were updated")
    elif before.get("update") and "update" in now:
        finding = _compare_updates(before["update"], now["update"], tolerance)
        yield (
            finding
            if before["weights"] == now["weights"]
            else finding._replace(match=max(finding.match, Match.ROUNDING))
        )


def _tolerance(before: Fingerprint, now: Fingerprint) -> float:
    if {"torch", "the accelerator"} & set(moved_generators(before, now)):
        return 0.0  # Other dropout masks may change the loss of a large batch by very little.
    is_repeatable = before.get("is_deterministic") and now.get("is_deterministic")
    if is_repeatable and before["hardware"] == now["hardware"]:
        return TIGHT_TOLERANCE
    return max(each.get("tolerance", TIGHT_TOLERANCE) for each in (before, now))


def _compare_batches(before: BatchDigest, now: BatchDigest) -> Finding:
    old = before["fields"]
    new = now["fields"]
    changed = [key for key in {**new, **old} if old.get(key) != new.get(key) and [] not in (old.get(key), new.get(key))]
    if not changed:
        return Finding(Quantity.DATA, Match.EXACT)
    names = [now["names"].get(key, "a field that is gone") for key in changed]
    only_floats = all(key in old and key in new and old[key][1] == new[key][1] for key in changed)
    sketches = list(zip(before["sketch"], now["sketch"], strict=False))
    is_rounding = only_floats and sketches and all(abs(a - b) <= _SKETCH_TOLERANCE for a, b in sketches)
    return Finding(Quantity.DATA, Match.ROUNDING if is_rounding else Match.DIFFERENT, listed(names, separator=", "))


def _shares_a_field(before: BatchDigest, now: BatchDigest) -> bool:
    return any(digests and digests == now["fields"].get(key) for key, digests in before["fields"].items())


def _compare_numbers(
    quantity: Quantity, before: Sequence[float], now: Sequence[float], tolerance: float, smallest: float
) -> Finding:
    if len(before) != len(now):
        return Finding(quantity, Match.DIFFERENT, _was("the number of values", len(before), len(now)))
    pairs = [(a, b) for a, b in zip(before, now, strict=True) if repr(a) != repr(b)]  # NaN is the same as NaN.
    far = [(a, b) for a, b in pairs if not math.isclose(a, b, rel_tol=tolerance, abs_tol=tolerance * smallest)]
    if not pairs:
        return Finding(quantity, Match.EXACT)
    return Finding(quantity, Match.DIFFERENT if far else Match.ROUNDING, _was("it", *(far or pairs)[0]))


def _compare_updates(before: list[list[float]], now: list[list[float]], tolerance: float) -> Finding:
    """By the bulk of the sample. Adam makes whole steps out of gradients that are only rounding, as before a norm."""
    if len(before) != len(now):
        return Finding(Quantity.UPDATE, Match.DIFFERENT, "other weights were trained")
    moved = [(a, b, spacing) for (a, spacing), (b, _) in zip(before, now, strict=True) if a or b]
    if all(a == b for a, b, _ in moved):
        return Finding(Quantity.UPDATE, Match.EXACT)
    errors = [(max(0.0, abs(a - b) - 2 * spacing), max(abs(a), abs(b))) for a, b, spacing in moved]
    off = sum(error > min(100 * tolerance, 0.3) * size for error, size in errors)
    is_far = math.hypot(*(error for error, _ in errors)) > 0.7 * math.hypot(*(size for _, size in errors))
    if off > 0.4 * len(moved) or is_far:
        return Finding(Quantity.UPDATE, Match.DIFFERENT, f"{off} of {len(moved)} sampled weights took another step")
    return Finding(Quantity.UPDATE, Match.ROUNDING)


def _was(name: str, old: float, new: float) -> str:
    return f"{name} was {old:.9g} and is {new:.9g}" if repr(old) != repr(new) else ""
