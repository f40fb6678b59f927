"""What a capture of attributes holds, and how it gets back into the relaunched script."""

import itertools
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, TypedDict

import torch

from lightning_preempt._state.attributes import rules
from lightning_preempt._state.attributes.backup import Backup
from lightning_preempt._state.attributes.baseline import Baseline
from lightning_preempt._state.attributes.decoder import Decoder
from lightning_preempt._state.attributes.nodes import CannotKeep, Node, tag_of
from lightning_preempt._state.attributes.places import Place, find, find_place
from lightning_preempt._state.attributes.scope import (
    ABSENT,
    TABLES_OF_MODULE,
    Key,
    Path,
    Scope,
    searched_attributes,
    spelled,
)
from lightning_preempt._values.digest import digest
from lightning_preempt._values.objects import attributes_of, class_name
from lightning_preempt._values.types import Kind, kind_of
from lightning_preempt._values.walk import Members, members, walk


class LeftOut(TypedDict):
    """A changed value that is not stored. If the relaunched script gets it back by itself, nothing is lost."""

    path: list[Key]
    reason: str
    cls: str
    digest: int | None


class SavedAttributes(TypedDict):
    """What lies under "attributes" in a `GeneratorStates`, from format 2 on."""

    after_start: bool  # Whether the hooks at the start of training had run.
    generators: list[tuple[list[Key], str, object]]  # Path, kind and state.
    values: list[tuple[list[Key], Node]]
    lost: list[LeftOut]


class Outcome(NamedTuple):
    """What a restore did, with attributes spelled as the user's patterns take them. All but the first give reasons."""

    put_back: list[str]
    left: list[str]  # To the script, by a rule.
    lost: list[str]
    homeless: list[str]  # The object that held it is not there.


class Restore:
    """Puts the stored values of one capture into the places that are `wanted`."""

    def __init__(
        self, baseline: Baseline, roots: Mapping[str, object], saved: SavedAttributes, wanted: Callable[[Place], bool]
    ) -> None:
        self._baseline = baseline
        self._scope = baseline.scope
        self._roots = roots
        self._saved = saved
        self._wanted = wanted
        self._outcome = Outcome([], [], [], [])
        self._decoder = Decoder(baseline, self._object_at, lambda: live_values(self._scope, roots))
        self._helpers_left_out: set[Path] = set()
        self._holders_with_gaps: set[int] = set()
        self._process_ids: list[Place] = []

    def run(self) -> Outcome:
        for entry in self._saved["lost"]:
            place = self._place_at(entry["path"])
            if place:
                self._note_left_out(place, entry)
        # Flags come last, since one may say that something beside it is ready.
        for path, node in sorted(self._saved["values"], key=lambda item: item[1] is True):
            place = self._place_at(path)
            if place:
                self._put_back(place, node)
        self._renew_process_ids()
        return self._outcome

    def _put_back(self, place: Place, node: Node) -> None:
        place.mark.has_changed = True
        if not (place.is_structure or tag_of(node) == "generator"):  # Those come back whatever else does not.
            if not self._scope.restores_attributes:
                self._outcome.lost.append(f"{spelled(place.path)} is left out")
                return
            if place.owner in self._helpers_left_out:
                return
        if node is True and id(place.holder) in self._holders_with_gaps and rules.is_unset(place.began_as):
            self._outcome.left.append(f"{spelled(place.path)} {rules.FLAG}")
            return
        before = Backup(place.get(), self._scope.bounds.kept_bytes, self._baseline.is_followed)
        try:
            place.set(self._decoder.decode(node, place.get(), place.mark_at(self._saved["after_start"])))
        except Exception as error:
            place.set(before.exactly())
            reason = str(error) if isinstance(error, CannotKeep) else "could not be made again"
            self._note_gap(place, reason, is_lost=reason != rules.NEW_TEXT)
        else:
            _reserve_hook_number(place)
            if place.path[-2] in TABLES_OF_MODULE and place.get() is not ABSENT:
                # As in `Module.__setattr__`. Pruning keeps the weight in a plain attribute, which would hide this one.
                attributes_of(self._object_at(place.owner)).pop(str(place.path[-1]), None)
            self._outcome.put_back.append(place.attribute)

    def _note_left_out(self, place: Place, entry: LeftOut) -> None:
        reason = entry["reason"]
        live = place.get()
        is_as_it_began = place.mark_at(self._saved["after_start"]).matches(live)
        if reason == rules.LATCH:
            place.mark.was_latch = True
            place.mark.has_changed = True  # So that a save before the first step lists it again.
        if reason == rules.PROCESS_ID:
            self._process_ids.append(place)
        elif reason in rules.OF_THE_PROCESS:
            if is_as_it_began:
                self._outcome.left.append(f"{spelled(place.path)} {reason}")
        elif entry["digest"] is None:
            if class_name(type(live)) != entry["cls"]:
                self._note_gap(place, reason, is_lost=True)
            elif not place.is_data:  # A loader's own iterators are made again as it goes back to its position.
                self._outcome.lost.append(f"{spelled(place.path)} {reason}")
        else:
            # A digest cannot tell two functions or files apart, so such a value must at least have been made anew.
            is_old_handle = is_as_it_began and kind_of(live) is Kind.HANDLE
            if is_old_handle or entry["digest"] != digest_of_left_out(live, self._scope):
                # No script makes a layer again by itself, or a function that has taken another's place.
                is_code = place.path[-2] == "_modules" or (is_as_it_began and callable(live))
                self._note_gap(place, reason, is_lost=is_code or reason == rules.TOO_LARGE)

    def _note_gap(self, place: Place, reason: str, *, is_lost: bool) -> None:
        lines = self._outcome.lost if is_lost else self._outcome.left
        lines.append(f"{spelled(place.path)} {reason}")
        self._holders_with_gaps.add(id(place.holder))
        is_of_helper = len(place.owner) > 1 and not place.is_in_layer
        if reason == rules.TOO_LARGE and is_of_helper:
            self._helpers_left_out.add(place.owner)

    def _renew_process_ids(self) -> None:
        """An object that seeds itself once in each process must not do so again. Any other set-up must run."""
        with_generators = [path for path, node in self._saved["values"] if tag_of(node) == "generator"]
        left_out = [each["path"] for each in self._saved["lost"] if each["reason"] != rules.PROCESS_ID]
        for place in self._process_ids:
            has_generator, has_gap = (
                any(tuple(path[: len(place.owner)]) == place.owner for path in paths)
                for paths in (with_generators, left_out)
            )
            if has_generator and not has_gap and id(place.holder) not in self._holders_with_gaps:
                place.set(os.getpid())
            elif place.get() != os.getpid():
                self._outcome.left.append(f"{spelled(place.path)} {rules.PROCESS_ID}")

    def _place_at(self, path: Sequence[Key]) -> Place | None:
        place = find_place(self._baseline, self._roots, path, self._saved["after_start"])
        if place:
            return place if self._wanted(place) else None
        if path[0] in self._roots and not self._scope.is_excluded(path):
            self._outcome.homeless.append(f"{spelled(path)} has no place in this script")
        return None

    def _object_at(self, path: Path) -> object:
        found = find(self._baseline, self._roots, path, self._saved["after_start"])
        return found.value if found and found.mark.kind in (Kind.OBJECT, Kind.GENERATOR, Kind.HANDLE) else None


def live_values(scope: Scope, roots: Mapping[str, object]) -> list[object]:
    """All that the search's bounds let it see below `roots`, and the items of longer lists."""
    seen: set[int] = set()

    def enter(path: Path, value: Any, kind: Kind) -> Members:
        if id(value) in seen or len(path) > 2 * scope.bounds.depth:
            return ()
        seen.add(id(value))
        with suppress(RuntimeError):  # Another thread is changing it.
            if kind is Kind.OBJECT:
                return list(searched_attributes(value, scope.ignored).items())
            within = members(value, kind, scope.bounds.items)
            if len(within) > scope.bounds.width and path[-1:] != ("_modules",):
                atoms.extend(held for _, held in within[scope.bounds.width :] if kind_of(held) is Kind.ATOM)
                within = within[: scope.bounds.width]
            atoms.extend(key for key, _ in within if type(key) is str)
            return within
        return ()

    atoms: list[object] = []
    found = (itertools.islice(walk(root, enter), scope.bounds.values) for root in roots.values())
    return [value for _, value, _ in itertools.chain(*found)] + atoms


def digest_of_left_out(value: object, scope: Scope) -> int:
    with suppress(Exception):  # Nothing that the search finds may fail a save.
        return digest(value, sampled=True, most=scope.bounds.values // 10)
    return 0


def _reserve_hook_number(place: Place) -> None:
    """A hook's key comes from a counter, which starts again in every process."""
    handles = torch.utils.hooks.RemovableHandle
    key = place.path[-1]
    if place.is_structure and isinstance(key, int):
        handles.next_id = max(handles.next_id, key + 1)
