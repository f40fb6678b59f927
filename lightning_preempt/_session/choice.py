"""Which of a job's trainings a `fit` is. It does no I/O of its own, and docs/reruns.md gives the rules to users."""

import enum
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

from lightning_preempt._platforms.job_ids import Source
from lightning_preempt._session.identity import (
    Identity,
    Place,
    edits,
    has_same_start,
    limit_edits,
    lowered_limits,
    method_edits,
)
from lightning_preempt._state.description import Edit, is_close
from lightning_preempt._values.digest import digest
from lightning_preempt._visits import Visit

_NUMBERS = 10**9


class Stored(Protocol):
    """A training in the store. The two questions may take a while."""

    number: int
    identity: Identity

    def finished_at(self) -> Mapping[str, float] | None:
        """How far it had come, by the names of the limits."""

    def is_running(self) -> bool: ...


class Kind(enum.Enum):
    """What a `fit` is to the training that it has chosen."""

    SAME = enum.auto()
    MOVED = enum.auto()  # The same as far as is known yet, but no later difference can be an edit.
    EDIT = enum.auto()
    NEW = enum.auto()
    REFUSED = enum.auto()


class Choice(NamedTuple):
    """`identity` is what the training is known by from now on."""

    kind: Kind
    number: int
    identity: Identity
    differences: Sequence[Edit] = ()  # From the training that stands in its place,
    reason: str = ""  # and why it is no edit of that one.
    goes_on_from: int | None = None  # A shorter training of this script, until this one has a checkpoint.


def choose(
    now: Identity, stored: Sequence[Stored], visits: Sequence[Visit], named_by: Source, *, is_same_module: bool
) -> Choice:
    """`stored` has the latest first. `is_same_module` says that the script's last `fit` had this very object."""
    last = visits[-1] if visits else None
    if last and (is_same_module or _has_weights_of(last, now)):
        now = {**now, "settings": {}}  # Training has changed the module's.
        is_same_module = True
    if last and last["ended"] != "finished" and _is_repeat(last, now, is_same_module):
        before: Identity = last["identity"]
        identity: Identity = {**before, "limits": now["limits"], "method": now["method"]}
        return Choice(Kind.SAME if last["ended"] else Kind.MOVED, last["number"], identity)

    place = (
        Place(after=last["number"], checkpoint=last["final_checkpoint"]) if last else Place(after=None, checkpoint=None)
    )
    now = {**now, "place": place}
    goes_on_from = last["stored_as"] if last and not is_same_module and _is_longer(last, now) else None
    visited = {visit["number"] for visit in visits}
    others = [each for each in stored if each.number not in visited]
    others.sort(key=lambda each: (not _is_in_place(each, place), each.identity.get("command") != now["command"]))
    for each in others:
        is_in_place = _is_in_place(each, place)
        # Elsewhere in the script, it may have begun from what another training left.
        could_be = is_in_place or now["trial"] is not None or has_same_start(each.identity, now)
        if could_be and not edits(each.identity, now) and not _other_differences(each, now, named_by):
            kind = Kind.SAME if is_in_place or now["trial"] is not None else Kind.MOVED
            return Choice(kind, each.number, now, goes_on_from=goes_on_from)

    new = Choice(
        Kind.NEW, _new_number(now, {*visited, *(each.number for each in stored)}), now, goes_on_from=goes_on_from
    )
    rivals = [each for each in others if _is_in_place(each, place) and each.identity.get("trial") is None]
    if now["trial"] is not None or not rivals:
        return new
    reasons = {each.number: _why_no_edit(each, now) for each in rivals}
    open_to_edits = [each for each in rivals if not reasons[each.number]]
    of_command = [each for each in open_to_edits if each.identity.get("command") == now["command"]]
    if of_command or len(open_to_edits) == 1:
        return Choice(Kind.EDIT, (of_command or open_to_edits)[0].number, now)
    rival = rivals[0]
    found = edits(rival.identity, now) + _other_differences(rival, now, named_by)
    is_refused = named_by is Source.USER and len(stored) == 1 and not visits and rival.finished_at() is not None
    reason = reasons[rival.number] or "is one of several that have stopped"
    return (
        Choice(Kind.REFUSED, rival.number, now, found) if is_refused else new._replace(differences=found, reason=reason)
    )


def _is_in_place(training: Stored, place: Place) -> bool:
    theirs = training.identity["place"]
    checkpoints = {theirs["checkpoint"], place["checkpoint"]} - {None}
    return theirs["after"] == place["after"] and len(checkpoints) < 2


def _other_differences(training: Stored, now: Identity, named_by: Source) -> list[Edit]:
    """Those that count only for a finished training, or for one that shares its ID with others."""
    before = training.identity
    command = [Edit("the command")] if before.get("command", now["command"]) != now["command"] else []
    of_work = method_edits(before, now)
    if not (command or of_work or lowered_limits(before, now, {})):
        return []
    reached = training.finished_at()
    if reached is not None:
        # A platform's retry has the same command. A user may raise a limit in it.
        return of_work + lowered_limits(before, now, reached) + (command if named_by is Source.PLATFORM else [])
    return command if command and (named_by is Source.PLATFORM or _why_no_edit(training, now)) else []


def _why_no_edit(training: Stored, now: Identity) -> str:
    before = training.identity
    if training.finished_at() is not None:
        return "has finished"
    # An elastic launcher restarts on other ranks without a new allocation.
    if now["allocation"] and (before.get("allocation"), before.get("ranks")) == (now["allocation"], now["ranks"]):
        return "ran in this same allocation"
    return "is running" if training.is_running() else ""


def _has_weights_of(visit: Visit, now: Identity) -> bool:
    final = visit["final_weights"]
    return bool(final and "starting_weights" in now and is_close(final, now["starting_weights"]))


def _is_repeat(visit: Visit, now: Identity, is_same_module: bool) -> bool:
    """In a notebook, the cell that seeds may not be run again after Ctrl+C."""
    before: Identity = visit["identity"]
    if is_same_module:
        now = {**now, "parameters": before["parameters"]}  # Training may have added layers.
    is_drawn_anew = not now["is_seeded"] or visit["ended"] == "interrupted" or "starting_weights" not in now
    return (is_same_module or is_drawn_anew or has_same_start(before, now)) and not edits(before, now)


def _is_longer(visit: Visit, now: Identity) -> bool:
    before: Identity = visit["identity"]
    if visit["ended"] != "finished" or not _is_repeat(visit, now, False) or method_edits(before, now):
        return False
    return bool(limit_edits(before, now)) and not lowered_limits(before, now, {})


def _new_number(now: Identity, taken: set[int]) -> int:
    """It follows from what the training is, so two launches that race take one number only if they are the same."""
    ignored = ("allocation", "starting_weights", "threads", *(() if now["is_seeded"] else ("seed", "data")))
    number = digest(ascii([value for key, value in now.items() if key not in ignored])) % _NUMBERS
    while number in taken or not number:
        number += 1
    return number
