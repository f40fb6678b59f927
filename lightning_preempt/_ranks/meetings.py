"""Lets any rank call all to a meeting, while at other times no rank waits for another."""

from collections.abc import Callable

from lightning_preempt._ranks.mailbox import Mailbox


class MeetingPoint:
    """The ranks pass numbered places in order, and any of them may skip some.

    One counter holds the furthest place that any rank has reached, and whether a meeting is called there. It only
    moves forward, by compare-and-set. So a meeting is always at a place that no rank has passed. A rank that skips
    that place takes the meeting along to its own next one, and those who were waiting go on.
    """

    def __init__(self, mailbox: Mailbox, ranks: int, wait: Callable[[Callable[[], bool]], None]) -> None:
        self._mailbox = mailbox
        self._ranks = ranks
        self._wait = wait
        self._place = 0
        self._last_meeting = 0
        self._seen = 0

    def meet(self, place: int, *, has_news: bool) -> bool:
        """If this is true on one rank, it is true on all at this place."""
        return self.move_to(place, has_news=has_news) and self._await_all(place)

    def move_to(self, place: int, *, has_news: bool = False) -> bool:
        """Waits for no rank. Tells whether a meeting is called here."""
        if place <= self._place:
            return False
        self._place = place
        while True:
            furthest, flag = divmod(self._seen, 2)
            is_called = bool(flag) and furthest != self._last_meeting
            if furthest >= place and (is_called or not has_news):
                return is_called and furthest == place
            wanted = 2 * max(place, furthest + 1) + (has_news or is_called)
            self._seen = self._mailbox.replace_count("meeting", self._seen, wanted)

    def _await_all(self, place: int) -> bool:
        counter = f"came{place}"
        came = self._mailbox.add(counter, 1)

        def is_settled() -> bool:
            nonlocal came
            is_skipped = self._mailbox.add("meeting") // 2 > place
            came = self._mailbox.add(counter)
            return came == self._ranks or is_skipped

        if came == self._ranks:
            self._mailbox.delete_counter(f"came{self._last_meeting}")
        else:
            self._wait(is_settled)
        if came == self._ranks:
            self._last_meeting = place
        else:
            self._mailbox.delete_counter(counter)
        return came == self._ranks
