"""Resumes a script from every boundary, and through a chain of kills, and compares with an undisturbed run."""

import os
import random
import shutil
import zlib
from pathlib import Path

from lightning_preempt import list_checkpoints
from tests.support.internals import progress_in, save_before_every_validation
from tests.support.training import JOB, kill_at, steps

CAVEAT = "may no longer be bit-identical"
IS_THOROUGH = bool(os.environ.get("EVERY_BOUNDARY"))  # `make test-exact`


def history(run, rank):
    return [event for event in run.events(rank) if event[0] != "start"]


def assert_continues(run, reference, step, ranks):
    """`run` began at `step`, and from there on did just what `reference` did."""
    for rank in range(ranks):
        expected, seen = history(reference, rank), history(run, rank)
        assert dict(run.events(rank)).get("start", step) == step
        for got, wanted in zip(seen, expected[-len(seen) :], strict=True):
            assert got == wanted, f"rank {rank}, resumed at step {step}:\n{got}\ninstead of\n{wanted}"
        # Nothing is left out: every later step is there.
        assert all(event in seen for event in expected if event[0].startswith("batch") and event[1][0] > step)


def assert_no_false_alarm(run):
    assert not any(words in run.output for words in ("differs", "rounding", "partial", "leaves out")), run.output


def kinds_of_boundaries(checkpoints):
    """Oldest first."""
    before = None
    for number, found in enumerate(checkpoints):
        boundary, done, window = progress_in(found.url)
        if boundary == "end" or (boundary == "validation" and found.step == checkpoints[-1].step):
            yield "the last step"
        elif boundary == "validation":
            yield "within a window" if done % window else "before a validation"
        elif not done:
            yield "after an epoch's end"
        else:
            yield "after a validation" if before == "validation" else "within an epoch" if number else "the first step"
        before = boundary


def one_of_each_kind(checkpoints, seed):
    by_kind = {}
    for kind, found in zip(kinds_of_boundaries(checkpoints), checkpoints, strict=True):
        by_kind.setdefault(kind, []).append(found)
    chance = random.Random(seed)
    return [chance.choice(alike) for alike in by_kind.values()]


def assert_exact_in_a_sample(script, folder, *, caveat=None):
    """For the long lists of scripts. `make test-exact` gives each of them the whole sweep."""
    (assert_exact_everywhere if IS_THOROUGH else assert_exact_from_boundaries)(script, folder, caveat=caveat)


def assert_exact_everywhere(script, folder, *, caveat=None):
    reference, reached = assert_exact_from_boundaries(script, folder, caveat=caveat)
    assert_exact_through_kills(script, folder / "chain", reference, reached)


def assert_exact_from_boundaries(script, folder, *, caveat):
    reference = script.launch().ok()
    whole = script.launch(folder / "whole", keep_last=1000, before=save_before_every_validation).ok()
    assert_continues(whole, reference, 0, script.ranks)
    checkpoints = list_checkpoints(folder / "whole" / JOB)
    reached = sorted({seen[0] for key, seen in reference.events() if key.startswith("batch")} - {0})
    assert {found.step for found in checkpoints} >= set(reached)
    seed = zlib.crc32(repr(reference.events()).encode())  # Not the same for all scripts.
    for number, found in enumerate(checkpoints if IS_THOROUGH else one_of_each_kind(checkpoints[::-1], seed)):
        dirpath = folder / str(number)
        shutil.copytree(found.url, dirpath / JOB / "_checkpoints" / Path(found.url).name)
        shutil.copytree(folder / "whole" / JOB / "_fingerprints", dirpath / JOB / "_fingerprints")
        run = script.launch(dirpath, every_n_train_steps=1000).ok()
        assert f"from step {found.step}," in run.output
        assert_continues(run, reference, found.step, script.ranks)
        assert_no_false_alarm(run)
        assert ("is verified" in run.output) == any(key.startswith("batch") for key, _ in run.events()), run.output
        assert "not resumable" not in run.output
        assert CAVEAT not in run.output or (caveat and caveat in run.output), run.output
    return reference, reached


def assert_exact_through_kills(script, dirpath, reference, reached):
    start = 0
    for step in sorted(random.Random(len(reached)).sample(reached[1:], min(4 if IS_THOROUGH else 2, len(reached) - 1))):
        run = script.launch(dirpath, kill_at(step)).killed()
        assert run["start"] == start
        assert_no_false_alarm(run)
        assert all(event in reference.events() for event in history(run, 0))
        start = steps(dirpath)[0]
        assert start >= reached[reached.index(step) - 1]
    assert_continues(script.launch(dirpath).ok(), reference, start, script.ranks)
