"""What training has changed, and a resume leaves to the script all the same. Each reason reads on from a name."""

import datetime
import io
import os
import threading
import time
import types
import weakref
from collections import defaultdict
from collections.abc import Mapping

from lightning_preempt._state.attributes.places import Place
from lightning_preempt._state.attributes.scope import ABSENT, Path, spelled
from lightning_preempt._values.types import Kind, kind_of

LATCH = "was set once, by the job's first step"
PROCESS_ID = "is the ID of the old process"
CACHE = "is a cache"
CLOCK = "is a reading of the clock"
NEW_TEXT = "holds text that this script does not have"
FLAG = "is a flag beside something that was left out"
OF_THE_PROCESS = (LATCH, PROCESS_ID, CACHE, CLOCK)  # The script makes these again, whatever they hold.
# With these, the resumed run lacks state that no script would make again.
TOO_LARGE = "is too large"
ITERATOR = "is an iterator"

_IMPORTED_AT = time.time()
_FURTHEST_DEADLINE_SECONDS = 7 * 24 * 3600
_SMALL_SHARE = 1e-3  # Of the budget. A value this small is kept whatever else is not.


def is_unset(value: object) -> bool:
    return value is ABSENT or value is None or value is False


def may_be_latch(place: Place) -> bool:
    """A new key of a dict is an entry, as in a history, and no setting."""
    value = place.get()
    is_scalar = kind_of(value) is Kind.ATOM and not is_unset(value)
    is_setting = is_unset(place.began_as) and (place.is_attribute or place.began_as is not ABSENT)
    return is_scalar and is_setting and not place.is_in_layer and not place.is_structure


def is_latch(place: Place) -> bool:
    latch = place.mark.latch
    return latch is not ABSENT and type(place.get()) is type(latch) and bool(place.get() == latch)


def holds_process_id(place: Place) -> bool:
    """Objects note it to tell whether they have been forked. In a container it is as small as any counter."""
    if type(place.get()) is not int or place.get() != os.getpid():
        return False
    first = place.began_as
    was_unset = is_unset(first) or (type(first) is int and first == os.getppid())
    return was_unset and (os.getpid() > 1000 or "pid" in str(place.path[-1]).lower())


def holds_clock_reading(place: Place) -> bool:
    """A counter may pass through the present time, but it began as another number."""
    first = place.began_as
    return is_clock_reading(place.get()) and (is_clock_reading(first) or type(first) not in (int, float))


def is_clock_reading(value: object) -> bool:
    seconds = value.timestamp() if type(value) is datetime.datetime and value.year > 2000 else value
    return type(seconds) is float and _IMPORTED_AT <= seconds <= time.time() + _FURTHEST_DEADLINE_SECONDS


def is_running_iterator(value: object) -> bool:
    """Such as a generator, whose place can be neither seen nor stored."""
    cls = type(value)
    if (
        not hasattr(cls, "__next__")
        or issubclass(cls, (io.IOBase, *weakref.ProxyTypes))
        or kind_of(value) is not Kind.HANDLE
    ):
        return False
    return not holds_nothing(value)


def holds_nothing(value: object) -> bool:
    """Nothing that training could use, as with an iterator that has ended, or a thread's own scratch."""
    return (type(value) is types.GeneratorType and not value.gi_frame) or issubclass(type(value), threading.local)


def over_budget(shares: Mapping[Path, float], arrays: set[Path]) -> set[Path]:
    """Leaves out the largest of the roots' attributes, each as a whole, until the rest fit."""
    tops = {path: tuple(spelled(path).split(".")[:2]) for path in shares}
    totals: dict[object, float] = defaultdict(float)
    for path, share in shares.items():
        totals[tops[path]] += share
    room = 1.0
    fitting = set()
    for top in sorted(totals, key=totals.__getitem__):
        room -= totals[top]
        if room >= 0:
            fitting.add(top)
    return {path for path in shares if tops[path] not in fitting and (shares[path] > _SMALL_SHARE or path in arrays)}
