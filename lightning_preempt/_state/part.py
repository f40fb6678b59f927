"""What a kind of state must do to be saved."""

from typing import Protocol, TypeVar

T = TypeVar("T")

Caveat = str  # A reason why a resume may not be exact, worded to follow a colon in the one warning that lists them.


class StatePart(Protocol[T]):
    """`T` declares what is stored. Every rank calls both methods."""

    def capture(self) -> T: ...

    def restore(self, saved: T) -> list[Caveat]: ...
