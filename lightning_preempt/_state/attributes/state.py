"""Captures and restores the generators and changed attributes below some roots."""

import fnmatch
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple, TypedDict

import torch

from lightning_preempt._io.objects import ScriptClasses, class_name
from lightning_preempt._state import generators
from lightning_preempt._state.attributes.backup import Backup
from lightning_preempt._state.attributes.baseline import Baseline, GeneratorMark
from lightning_preempt._state.attributes.changes import Comparison, Place, find_mark, find_place
from lightning_preempt._state.attributes.kinds import (
    Bounds,
    Key,
    Kind,
    Path,
    holds_nothing,
    is_running_iterator,
    kind_of,
    spelled,
)
from lightning_preempt._state.attributes.values import TOO_LARGE, CannotKeep, Decoder, Encoder, Node, copied
from lightning_preempt._state.digest import digest
from lightning_preempt._state.generators import GeneratorStates

_SMALL_SHARE = 1e-3  # Of the bounds. A value this small is kept whatever else is not.


class LostValue(TypedDict):
    """A changed value that is not stored. If the relaunched script gets it back by itself, nothing is lost."""

    path: list[Key]
    reason: str
    cls: str
    digest: int | None  # `None` for an iterator.


class SavedAttributes(TypedDict):
    """What lies under "attributes" in a `GeneratorStates`, from format 2 on."""

    after_start: bool  # Whether `on_train_start` had run.
    generators: list[tuple[list[Key], str, object]]  # Path, kind and state.
    values: list[tuple[list[Key], Node]]
    lost: list[LostValue]


class Outcome(NamedTuple):
    """What a restore did, with attributes spelled as `exclude_state` takes them."""

    put_back: list[str]
    lost: list[str]  # Each with its reason.
    homeless: list[str]  # Likewise, where the object that held it is not there.


class Search:
    """What all `ObjectState`s of one process share."""

    def __init__(
        self,
        exclude: Sequence[str] = (),
        bounds: Bounds = Bounds(),  # noqa: B008
        ignored: frozenset[str] = frozenset(),
        weights: Callable[[], Collection[torch.Tensor]] = tuple,
        device: torch.device = torch.device("cpu"),  # noqa: B008
    ) -> None:
        self.baseline, self.exclude, self.device = Baseline(bounds, ignored, weights), exclude, device
        self.after_start = False
        self.elsewhere: set[int] = set()  # The ids of the module and its like, which no path from a loader leads into.

    def is_excluded(self, path: Sequence[Key]) -> bool:
        names = (spelled(tuple(path[:length])) for length in range(1, len(path) + 1))
        return bool(self.exclude) and any(
            fnmatch.fnmatchcase(name, pattern) for name in names for pattern in self.exclude
        )

    def classes(self, roots: Mapping[str, object]) -> ScriptClasses:
        def live() -> Iterator[object]:
            now = Baseline(
                self.baseline.bounds._replace(copied_bytes=0, reads_large_arrays=False), self.baseline.ignored
            )
            now.met = []
            now.mark(list(roots.values()))
            yield from now.met

        return ScriptClasses(live())


class ObjectState:
    """The global generators of the CPU, and what has changed in the objects below `roots`.

    `streams` names the roots that are rebuilt on the way back to their position, and says whether each has a state of
    its own. Below those only generators count, and if it has none, plain settings and buffers too. `format_1_roots`
    are the names by which format 1 knew its generators.
    """

    def __init__(
        self,
        search: Search,
        roots: Mapping[str, object],
        format_1_roots: Mapping[str, object],
        streams: Mapping[str, bool] | None = None,
    ) -> None:
        self._search, self._baseline, self._format_1_roots, self._streams = (
            search,
            search.baseline,
            format_1_roots,
            streams or {},
        )
        self.roots = {name: thing for name, thing in roots.items() if thing is not None}
        self._generators: dict[Path, object] | None = None
        for name, thing in self.roots.items():
            self._baseline.root(name, thing)

    def capture(self, *, is_momentary: bool = False) -> GeneratorStates:
        """If it `is_momentary`, the result shares arrays with the live objects."""
        found = self._compare()
        self._generators, encoder = found.generators, Encoder(self._baseline, found.paths)
        lost = [_lost(place, "is an iterator") for place in self._kept(found.iterators)]
        encoded: list[tuple[Place, Node, float]] = []
        for place in sorted(self._kept(found.changed), key=lambda place: not place.is_structure):
            if holds_nothing(place.get()):
                continue
            try:
                mark = place.slot.mark(self._search.after_start)
                encoded.append((place, *encoder.encode(place, mark)))
            except CannotKeep as error:
                lost.append(_lost(place, str(error)))
        too_large = _over_the_bounds(encoded)
        lost += [_lost(place, TOO_LARGE) for place in too_large.values()]
        values = [
            (list(place.path), node if is_momentary else copied(node))
            for place, node, _ in encoded
            if place.path not in too_large
        ]
        return self._with_generators(values, lost)

    def capture_generators(self) -> GeneratorStates:
        """Cheap enough to do for every batch."""
        return self._with_generators([], [])

    def restore_generators(self, state: GeneratorStates) -> None:
        generators.restore_globals(state)
        if "attributes" not in state:
            generators.restore_by_path(self._format_1_roots, state)
            return
        saved: SavedAttributes = state["attributes"]
        for path, description, value in saved["generators"]:
            mark = find_mark(self._baseline, self.roots, tuple(path), saved["after_start"])[0]
            if (
                isinstance(mark, GeneratorMark)
                and generators.describe(mark.target()) == description
                and not self._search.is_excluded(path)
            ):
                generators.set_state(mark.target(), value)

    def restore(self, state: GeneratorStates, leave: Callable[[Place], bool] = lambda place: False) -> Outcome:
        """An object comes back whole or not at all, except for its generators and its layers."""
        outcome = Outcome([], [], [])
        if saved := state.get("attributes"):
            self._restore(saved, leave, outcome)
        self.restore_generators(state)
        return outcome

    def rewind(self, state: GeneratorStates) -> Outcome:
        """As `restore`, to an earlier state: what has changed only since then goes back to how it began."""
        if saved := state.get("attributes"):
            known = {place.key for place in self.places_in(state)}
            for place in self._kept(self._compare(saved["after_start"]).changed):
                if place.key not in known and not place.is_structure:
                    place.set(place.slot.mark(saved["after_start"]).original(place.get()))
        return self.restore(state, leave=lambda place: place.is_structure)

    def is_of_stream(self, place: Place) -> bool:
        return place.path[0] in self._streams

    def places_in(self, state: GeneratorStates) -> list[Place]:
        """Those that had changed when `state` was captured."""
        saved: SavedAttributes = state["attributes"]
        paths = [*(path for path, _ in saved["values"]), *(lost["path"] for lost in saved["lost"])]
        return list(
            filter(None, (find_place(self._baseline, self.roots, tuple(path), saved["after_start"]) for path in paths))
        )

    def changes(self) -> list[Place]:
        return self._compare().changed

    def iterators(self) -> list[object]:
        found = self._compare()
        held = [*self.roots.values(), *(place.get() for place in (*found.changed, *found.iterators))]
        return [each for each in held if kind_of(each) is Kind.OPAQUE and is_running_iterator(each)]

    def hold(self, places: Sequence[Place], max_bytes: float | None = None) -> list[tuple[Place, Backup]]:
        limit = self._baseline.bounds.kept_bytes if max_bytes is None else max_bytes
        return [(place, Backup(place.get(), self._baseline, limit)) for place in places]

    @contextmanager
    def rewound(self, state: GeneratorStates | None = None) -> Iterator[None]:
        """Goes back to `state`, if given. Afterwards all is as before, except for what the body has `accept`ed."""
        before, held = self.capture_generators(), self.hold(self.changes())
        marks = {place.path: place.slot.mark(self._search.after_start) for place, _ in held}
        if state:
            self.rewind(state)
        yield
        for place in self.changes():
            if place.path not in marks:
                place.set(place.slot.mark(self._search.after_start).original(place.get()))
        for place, backup in held:
            if place.slot.mark(self._search.after_start) is marks[place.path]:
                place.set(backup.exactly())
        self.restore_generators(before)

    def accept(self, places: Sequence[Place]) -> None:
        """Takes these values as the baseline."""
        for place in places:
            mark = self._baseline.mark(place.get())
            place.slot.is_sticky = False
            setattr(place.slot, "after_start" if self._search.after_start else "initial", mark)

    def _compare(self, after_start: bool | None = None) -> Comparison:
        self._baseline.forget_weights()
        after_start = self._search.after_start if after_start is None else after_start
        return Comparison(self._baseline, self.roots, self._search.elsewhere, after_start)

    def _is_rebuilt(self, place: Place) -> bool:
        if not self.is_of_stream(place):
            return False
        is_setting = len(place.path) == len(place.owner) + 1 and kind_of(place.get()) is Kind.ATOM
        # Training may fill a container that the stream only reads, as with a replay buffer.
        is_buffer = kind_of(place.get()) in (Kind.SEQUENCE, Kind.ARRAY) and place.slot.initial.is_same(place.get())
        return self._streams[str(place.path[0])] or not (is_setting or is_buffer)

    def _kept(self, places: Sequence[Place]) -> list[Place]:
        return [
            place
            for place in places
            if not self._is_rebuilt(place) and (place.is_structure or not self._search.is_excluded(place.path))
        ]

    def _with_generators(self, values: list[tuple[list[Key], Node]], lost: list[LostValue]) -> GeneratorStates:
        if self._generators is None:
            self._generators = self._compare().generators
        held = [
            (list(path), generators.describe(each), generators.get_state(each))
            for path, each in self._generators.items()
        ]
        saved = SavedAttributes(after_start=self._search.after_start, generators=held, values=values, lost=lost)
        return {**generators.capture_globals(), "attributes": saved}

    def _restore(self, saved: SavedAttributes, leave: Callable[[Place], bool], outcome: Outcome) -> None:
        def place_at(path: Sequence[Key]) -> Place | None:
            place = find_place(self._baseline, self.roots, tuple(path), saved["after_start"])
            if not place and path[0] in self.roots.keys() - self._streams.keys() and not self._search.is_excluded(path):
                outcome.homeless.append(f"{spelled(tuple(path))} has no place in this script")
            return place if place and self._kept([place]) and not leave(place) else None

        def object_at(path: Path) -> object:
            mark = find_mark(self._baseline, self.roots, path, saved["after_start"])[0]
            return mark.target() if mark and mark.can_be_referred_to else None

        self._baseline.forget_weights()
        incomplete: set[Path] = set()
        for lost in saved["lost"]:
            if (place := place_at(lost["path"])) and not _has_come_back(lost, place, saved["after_start"]):
                # A loader's own iterators are made again as it goes back to its position.
                is_remade = lost["digest"] is None and class_name(type(place.get())) == lost["cls"]
                if not is_remade:
                    incomplete.add(place.owner)
                if not (is_remade and place.is_data):
                    outcome.lost.append(f"{spelled(place.path)} {lost['reason']}")
        groups: dict[tuple[Path, bool], list[tuple[Place, Node]]] = defaultdict(list)
        for path, node in saved["values"]:
            if place := place_at(path):
                place.slot.is_sticky = True
                is_independent = place.is_structure or (type(node) is list and node[0] == "generator")
                if is_independent or place.owner not in incomplete:
                    groups[place.path if is_independent else place.owner, is_independent].append((place, node))
        decoder = Decoder(self._baseline, self._search.classes(self.roots), self._search.device, object_at)
        for group in groups.values():
            before = self.hold([place for place, _ in group])
            try:
                for current, node in group:
                    current.set(decoder.decode(node, current.get(), current.slot.mark(saved["after_start"])))
                    _reserve_hook_number(current)
                outcome.put_back.extend(place.attribute for place, _ in group)
            except CannotKeep as error:
                outcome.lost.append(f"{spelled(current.path)} {error}")
                for place, backup in before:
                    place.set(backup.exactly())


def _lost(place: Place, reason: str) -> LostValue:
    value = place.get()
    content = None if kind_of(value) is Kind.OPAQUE and is_running_iterator(value) else digest(value, sampled=True)
    return {"path": list(place.path), "reason": reason, "cls": class_name(type(value)), "digest": content}


def _has_come_back(lost: LostValue, place: Place, after_start: bool) -> bool:
    """A digest cannot tell two functions or files apart, so such a value must at least have been made anew."""
    live = place.get()
    is_the_first = kind_of(live) is Kind.OPAQUE and place.slot.mark(after_start).matches(live)
    return not is_the_first and lost["digest"] == digest(live, sampled=True)


def _over_the_bounds(encoded: Sequence[tuple[Place, Node, float]]) -> dict[Path, Place]:
    """Leaves out the largest of the roots' attributes, each as a whole, until the rest fit."""
    shares: dict[str, float] = defaultdict(float)
    tops = [".".join(spelled(place.path).split(".")[:2]) for place, _, _ in encoded]
    for top, (_, _, share) in zip(tops, encoded, strict=True):
        shares[top] += share
    room = 1.0
    fitting = {top for top, share in sorted(shares.items(), key=lambda item: item[1]) if (room := room - share) >= 0}
    return {
        place.path: place
        for top, (place, node, share) in zip(tops, encoded, strict=True)
        if top not in fitting and (share > _SMALL_SHARE or (type(node) is list and node[0] == "array"))
    }


def _reserve_hook_number(place: Place) -> None:
    """A hook's key comes from a counter, which starts again in every process."""
    handles, key = torch.utils.hooks.RemovableHandle, place.path[-1]
    if place.is_structure and isinstance(key, int):
        handles.next_id = max(handles.next_id, key + 1)
