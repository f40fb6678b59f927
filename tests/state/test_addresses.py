from types import SimpleNamespace

import pytest
from lightning_preempt._state.attributes.changes import find_place
from lightning_preempt._state.attributes.kinds import Bounds

from lightning_preempt._state.attributes.baseline import Baseline


class Layer:
    resets = 0


@pytest.mark.parametrize(("key", "is_found"), [(0x7F070C3A5ED0, False), (16, True), (1_766_000_000_000, True)])
def test_nothing_is_put_back_by_an_address_that_another_object_may_have_now(key, is_found):
    roots = {"pruning": SimpleNamespace(layers={key: Layer()})}
    place = find_place(Baseline(Bounds(), frozenset()), roots, ("pruning", "layers", key, "resets"), False)
    assert (place is not None) == is_found
