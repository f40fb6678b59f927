"""Captures and restores the generators and changed attributes below some roots."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from lightning_preempt._state import format_1
from lightning_preempt._state.attributes import rules
from lightning_preempt._state.attributes.backup import Backup
from lightning_preempt._state.attributes.baseline import Baseline
from lightning_preempt._state.attributes.encoder import Encoder
from lightning_preempt._state.attributes.nodes import CannotKeep, Node, copied, tag_of
from lightning_preempt._state.attributes.places import Comparison, Place, find, find_place
from lightning_preempt._state.attributes.restore import LeftOut, Outcome, Restore, SavedAttributes, digest_of_left_out
from lightning_preempt._state.attributes.scope import ABSENT, Key, Path, spelled
from lightning_preempt._values import generators
from lightning_preempt._values.generators import GeneratorStates
from lightning_preempt._values.objects import class_name
from lightning_preempt._values.types import Kind, kind_of


class ObjectState:
    """The global generators of the CPU, and what has changed in the objects below `roots`.

    `streams` names the roots that are rebuilt on the way back to their position, and says whether each has a state of
    its own. Below those only generators count, and if it has none, plain settings and buffers too. `format_1_roots`
    are the names by which format 1 knew its generators.
    """

    def __init__(
        self,
        baseline: Baseline,
        roots: Mapping[str, object],
        format_1_roots: Mapping[str, object] | None = None,
        streams: Mapping[str, bool] | None = None,
    ) -> None:
        self.baseline = baseline
        self.roots = {name: thing for name, thing in roots.items() if thing is not None}
        self._scope = baseline.scope
        self._format_1_roots = format_1_roots or {}
        self._streams = streams or {}
        self._generators: dict[Path, object] | None = None
        self._scope.refresh()
        for name, thing in self.roots.items():
            baseline.root(name, thing)

    # What has changed.

    def changes(self) -> list[Place]:
        return self._compare().changed

    def note_changes(self) -> list[Place]:
        """From now on these count as changed, even when they are back at their baseline."""
        changes = self.changes()
        for place in changes:
            place.mark.has_changed = True
        return changes

    def accept(self, places: Iterable[Place]) -> None:
        """Takes these values as the baseline."""
        self._scope.refresh()
        for place in places:
            mark = self.baseline.mark(place.get())
            if self.baseline.after_start:
                place.mark.after_start = mark
                place.mark.has_changed = False
            else:
                place.marks[place.path[-1]] = mark

    def end_first_step(self) -> None:
        if self.baseline.is_in_first_step:
            self._note_latches(self.changes())
            self.baseline.is_in_first_step = False

    def iterators(self) -> list[object]:
        found = self._compare()
        held = [*self.roots.values(), *(place.get() for place in (*found.changed, *found.handles))]
        return list(filter(rules.is_running_iterator, held))

    def code(self) -> tuple[dict[str, Any], set[type]]:
        """The handles that the objects hold, such as functions, by name, and the objects' classes with their bases."""
        found = self._compare()
        held = {spelled(place.path): place.get() for place in (*found.handles, *found.changed)}
        return held, {base for cls in found.classes for base in cls.__mro__}

    def is_of_stream(self, place: Place) -> bool:
        return place.path[0] in self._streams

    # A save.

    def capture(self, *, is_momentary: bool = False) -> GeneratorStates:
        """If it `is_momentary`, the result shares arrays with the live objects."""
        found = self._compare()
        self._generators = found.generators
        if self.baseline.is_in_first_step:
            self._note_latches(found.changed)
        left_out = [self._left_out(place, rules.CACHE) for place in self._kept(found.caches)]
        iterators = [place for place in found.handles if rules.is_running_iterator(place.get())]
        left_out += [self._left_out(place, rules.ITERATOR) for place in self._kept(iterators)]
        encoder = Encoder(self.baseline, found.paths)
        encoded: list[tuple[Place, Node, float]] = []
        for place in sorted(self._kept(found.changed), key=lambda place: not place.is_structure):
            place.mark.has_changed |= self.baseline.after_start
            if rules.holds_nothing(place.get()) or self._scope.is_saved_elsewhere(place.get()):
                continue
            try:
                self._apply_rules(place)
                encoded.append((place, *encoder.encode(place)))
            except CannotKeep as error:
                left_out.append(self._left_out(place, str(error)))
        arrays = {place.path for place, node, _ in encoded if tag_of(node) == "array"}
        too_large = rules.over_budget({place.path: share for place, _, share in encoded if share}, arrays)
        left_out += [self._left_out(place, rules.TOO_LARGE) for place, _, _ in encoded if place.path in too_large]
        values = [(list(place.path), node) for place, node, _ in encoded if place.path not in too_large]
        return self._with_generators(values if is_momentary else [(path, copied(n)) for path, n in values], left_out)

    def capture_generators(self) -> GeneratorStates:
        """Cheap enough to do for every batch."""
        return self._with_generators([], [])

    # A resume.

    def restore(self, state: GeneratorStates, only: Callable[[Place], bool] = lambda place: True) -> Outcome:
        def is_wanted(place: Place) -> bool:
            return bool(self._kept([place])) and only(place)

        outcome = Outcome([], [], [], [])
        if "attributes" in state:
            self._scope.refresh()
            outcome = Restore(self.baseline, self.roots, state["attributes"], is_wanted).run()
        # A stream makes its own machinery again.
        outcome.homeless[:] = [line for line in outcome.homeless if not line.startswith(tuple(self._streams))]
        self.restore_generators(state)
        return outcome

    def restore_generators(self, state: GeneratorStates) -> None:
        generators.restore_globals(state)
        if "attributes" not in state:
            format_1.restore_generators(self._format_1_roots, state)
            return
        saved: SavedAttributes = state["attributes"]
        for path, description, value in saved["generators"]:
            found = find(self.baseline, self.roots, path, saved["after_start"])
            is_alike = found and found.mark.kind is Kind.GENERATOR and generators.describe(found.value) == description
            if found and is_alike and not self._scope.is_excluded(path):
                generators.set_state(found.value, value)

    def rewind(self, state: GeneratorStates) -> Outcome:
        """As `restore`, to an earlier state: what has changed only since then goes back to how it began."""
        if "attributes" in state:
            after_start = state["attributes"]["after_start"]
            known = {place.key for place in self.places_in(state)}
            for place in self._kept(self._compare(after_start).changed):
                # Before training starts, only a load hook's changes are of a later time.
                is_later = self.baseline.after_start or place.mark.has_changed
                if is_later and place.key not in known and not place.is_structure:
                    place.set(place.mark_at(after_start).starting_value(place.get()))
        return self.restore(state, only=lambda place: not place.is_structure)

    @contextmanager
    def rewound(self, state: GeneratorStates, lost: list[str] | None = None) -> Iterator[None]:
        """Afterwards all is as before, but for what the body has `accept`ed, and the objects that it has made.

        `lost` gets what the body has to do without.
        """
        after_start = self.baseline.after_start
        before = self.capture_generators()
        held = {place.key: (place.mark_at(after_start), place, backup) for place, backup in self.hold(self.changes())}
        outcome = self.rewind(state)
        if lost is not None:
            lost += outcome.lost
        shown = {place.key: place.get() for place in self.changes()}
        yield

        def is_made_by_body(place: Place) -> bool:
            is_new = place.get() is not shown.get(place.key) and not place.mark_at(after_start).matches(place.get())
            return is_new and kind_of(place.get()) in (Kind.OBJECT, Kind.HANDLE)

        for place in self.changes():
            if place.key not in held and not is_made_by_body(place):
                place.set(place.mark_at(after_start).starting_value(place.get()))
        for mark, place, backup in held.values():
            if place.mark_at(after_start) is mark and not is_made_by_body(place):
                place.set(backup.exactly())
        self.restore_generators(before)

    def places_in(self, state: GeneratorStates) -> list[Place]:
        """Those that had changed when `state` was captured."""
        saved: SavedAttributes = state["attributes"]
        paths = [*(path for path, _ in saved["values"]), *(each["path"] for each in saved["lost"])]
        found = (find_place(self.baseline, self.roots, path, saved["after_start"]) for path in paths)
        return [place for place in found if place]

    def hold(self, places: Sequence[Place], max_bytes: float | None = None) -> list[tuple[Place, Backup]]:
        limit = self._scope.bounds.kept_bytes if max_bytes is None else max_bytes
        return [(place, Backup(place.get(), limit, self.baseline.is_followed)) for place in places]

    def _compare(self, after_start: bool | None = None) -> Comparison:
        self._scope.refresh()
        return Comparison(self.baseline, self.roots, self.baseline.after_start if after_start is None else after_start)

    def _kept(self, places: Sequence[Place]) -> list[Place]:
        wanted = (place for place in places if place.is_structure or not self._scope.is_excluded(place.path))
        return [place for place in wanted if not self._is_rebuilt(place)]

    def _is_rebuilt(self, place: Place) -> bool:
        if not self.is_of_stream(place):
            return False
        kind = kind_of(place.get())
        is_setting = place.is_attribute and kind is Kind.ATOM
        # Training may fill a container that the stream only reads, as with a replay buffer.
        is_buffer = kind in (Kind.SEQUENCE, Kind.ARRAY) and place.mark.is_same(place.get())
        return self._streams[str(place.path[0])] or not (is_setting or is_buffer)

    def _note_latches(self, changes: Sequence[Place]) -> None:
        for place in changes:
            if (place.mark.was_latch or not self.baseline.is_resumed) and rules.may_be_latch(place):
                place.mark.latch = place.get()

    def _apply_rules(self, place: Place) -> None:
        if self._scope.is_included(place.path):
            return
        if rules.holds_process_id(place):
            raise CannotKeep(rules.PROCESS_ID)
        is_awaited = place.mark.was_latch and self.baseline.is_in_first_step and rules.is_unset(place.get())
        if is_awaited or rules.is_latch(place):
            raise CannotKeep(rules.LATCH)
        place.mark.latch = ABSENT
        if rules.holds_clock_reading(place):
            raise CannotKeep(rules.CLOCK)
        if rules.is_running_iterator(place.get()):
            raise CannotKeep(rules.ITERATOR)

    def _left_out(self, place: Place, reason: str) -> LeftOut:
        is_comparable = reason not in (rules.ITERATOR, *rules.OF_THE_PROCESS)
        contents = digest_of_left_out(place.get(), self._scope) if is_comparable else None
        return {"path": list(place.path), "reason": reason, "cls": class_name(type(place.get())), "digest": contents}

    def _with_generators(self, values: list[tuple[list[Key], Node]], left_out: list[LeftOut]) -> GeneratorStates:
        if self._generators is None:
            self._generators = self._compare().generators
        states = [
            (list(path), generators.describe(each), generators.get_state(each))
            for path, each in self._generators.items()
        ]
        saved = SavedAttributes(after_start=self.baseline.after_start, generators=states, values=values, lost=left_out)
        return {**generators.capture_globals(), "attributes": saved}
