import pytest

from lightning_preempt._patches import Patches


class Thing:
    size = 1

    def name(self):
        return "thing"


def test_patches_are_undone_after_an_error_too():
    thing = Thing()

    def fail_while_patched():
        with Patches() as patches:
            patches.wrap(thing, "name", lambda name: name().upper())
            patches.set(Thing, "size", 2)
            raise ValueError(f"{thing.name()} {thing.size}")

    with pytest.raises(ValueError, match="THING 2"):
        fail_while_patched()
    assert (vars(thing), Thing.size) == ({}, 1)


def test_patches_may_be_undone_in_any_order():
    thing, first, second = Thing(), Patches(), Patches()
    first.wrap(thing, "name", lambda name: f"a {name()}")
    second.wrap(thing, "name", lambda name: f"{name()}!")
    first.close()
    assert thing.name() == "thing!"
    second.close()
    assert vars(thing) == {}


def test_value_that_someone_else_has_set_since_stays():
    thing = Thing()
    with Patches() as patches:
        patches.set(thing, "size", 2)
        thing.size = 3
    assert thing.size == 3
