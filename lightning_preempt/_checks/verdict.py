"""The one line that a resume's check ends in. Only a match says "verified"."""

from collections.abc import Sequence
from typing import NamedTuple

from lightning_preempt._checks import causes
from lightning_preempt._checks.fingerprint import Finding, Fingerprint, Match, Quantity, compare
from lightning_preempt._log import counted, listed

_COMPARED = {
    Quantity.DATA: "the next batch",
    Quantity.COUNTERS: "the counters",
    Quantity.LOSS: "the loss",
    Quantity.RATES: "the learning rate",
    Quantity.UPDATE: "the update of the weights",
}
_SUBJECTS = {**_COMPARED, Quantity.DATA: "the data", Quantity.COUNTERS: "a counter"}


class RankResult(NamedTuple):
    """One rank's comparison."""

    findings: list[Finding]
    edits: list[str]  # What the user has changed since the earlier attempt.
    cause: str  # Of its first difference.
    missing: list[str]  # State that did not come back.


class Verdict(NamedTuple):
    """`outcome` is what `status` shows: verified, rounding, partial, differs or unchecked."""

    outcome: str
    message: str


def unchecked(step: int, *, is_resized: bool = False) -> Verdict:
    why = "the job has been resized" if is_resized else "the attempt that saved it left no record of what came next"
    return Verdict("unchecked", f"There is nothing to compare the resume from step {step} with: {why}.")


def judge_rank(before: Fingerprint, now: Fingerprint, edits: list[str], missing: list[str]) -> RankResult:
    findings = compare(before, now)
    first = next((finding for finding in findings if finding.match is Match.DIFFERENT), None)
    return RankResult(findings, edits, causes.after_resume(first.quantity, before, now) if first else "", missing)


def judge(step: int, results: Sequence[RankResult]) -> Verdict:
    found = [(finding, rank) for rank, result in enumerate(results) for finding in result.findings]
    if not found:
        return unchecked(step)
    wrong = [(finding, rank) for finding, rank in found if finding.match is Match.DIFFERENT]
    if not wrong:
        return _agreement(step, results)
    first, rank = min(wrong, key=lambda pair: (pair[0].quantity, pair[1]))
    ranks = [str(rank) for finding, rank in wrong if finding.quantity is first.quantity]
    where = f"on rank{'s' * (len(ranks) > 1)} {listed(ranks, separator=', ')} ({first.detail})"
    is_same_batch = first.quantity > Quantity.DATA and results[rank].findings[0][:2] == (Quantity.DATA, Match.EXACT)
    before_it = " The batch was the same." * is_same_batch
    subject = _SUBJECTS[first.quantity]
    edits = sorted({name for result in results for name in result.edits})
    why = f"Likely causes: {results[rank].cause}. `lightning-preempt rehearse` tests a fix in minutes."
    if edits:
        why = f"Since that attempt, you have changed {listed(edits, separator=', ')}."
    return Verdict(
        "differs",
        f"After the resume from step {step}, {subject} differs from the earlier attempt's {where}.{before_it} "
        f"Training goes on, but not to the same bits. {why}",
    )


def without_names(result: RankResult) -> RankResult:
    """For the store, since a batch's keys may be part of a sample."""
    findings = [
        each._replace(detail="some of the batch") if each.quantity is Quantity.DATA else each
        for each in result.findings
    ]
    return result._replace(findings=findings)


def _agreement(step: int, results: Sequence[RankResult]) -> Verdict:
    findings = [finding for result in results for finding in result.findings]
    *most, last = (_COMPARED[quantity] for quantity in sorted({finding.quantity for finding in findings}))
    ranks = sum(bool(result.findings) for result in results)
    where = f" on {ranks} of {counted(len(results), 'rank')}" if len(results) > 1 else ""
    rounded = [_COMPARED[each] for each in sorted({each.quantity for each in findings if each.match is Match.ROUNDING})]
    how = f"up to rounding in {' and '.join(rounded)}, so not bit for bit" if rounded else "bit for bit"
    matches = f"{', '.join(most)}{' and ' * bool(most)}{last} match the earlier attempt's{where}, {how}"
    if missing := sorted({name for result in results for name in result.missing}):
        return Verdict(
            "partial",
            f"The resume from step {step} is partial: {matches}, but {listed(missing, 20, ', ')} did not come back. "
            "Keep such state in an attribute or in a loop's state, or save it in a hook. If it does not matter, "
            "name it in exclude_state=.",
        )
    message = f"The resume from step {step} is verified: {matches}."
    if idle := next((finding.detail for finding in findings if finding.match is Match.NO_EFFECT), None):
        message += f" That leaves out {idle}, which had other values and no effect on the step."
    return Verdict("rounding" if rounded else "verified", message)
