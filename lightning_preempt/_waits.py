"""Says what a long wait is for, and how far it has come: with a bar on a terminal, and otherwise with a line."""

import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from rich.filesize import decimal

from lightning_preempt import _activity
from lightning_preempt._durations import format_duration
from lightning_preempt._log import log, printable

QUIET_SECONDS = 3.0
SECONDS_BETWEEN_LINES = 30.0
_TICK_SECONDS = 0.2


class Wait:
    """Counts bytes, unless it has a `unit`. Work that nothing waits for gets no bar, and its first line late."""

    def __init__(self, what: str, total: int, *, unit: str = "", is_awaited: Callable[[], bool] = lambda: True) -> None:
        self._what = printable(what)
        self._total = total
        self._unit = unit
        self._is_awaited = is_awaited
        self._done = 0
        self._lock = threading.Lock()
        self._has_ended = threading.Event()
        self._began = time.monotonic()

    def advance(self, amount: int = 1) -> None:
        with self._lock:
            self._done += amount
        _activity.note()

    @contextmanager
    def shown(self, is_shown: bool = True) -> Iterator[Callable[[int], None]]:
        """Gives `advance`."""
        reporter = threading.Thread(target=self._report, name="preempt-progress", daemon=True)
        if is_shown:
            reporter.start()
        try:
            yield self.advance
        finally:
            self._has_ended.set()
            if is_shown:
                reporter.join()

    def _report(self) -> None:
        last_line_at = self._began
        has_spoken = False
        self._has_ended.wait(QUIET_SECONDS)
        while not self._has_ended.is_set():
            if self._is_awaited() and os.isatty(2):
                with suppress(OSError):  # The terminal may be gone.
                    self._show_bar()
            elif (self._is_awaited() and not has_spoken) or time.monotonic() - last_line_at > SECONDS_BETWEEN_LINES:
                last_line_at = time.monotonic()
                has_spoken = True
                log.info(f"{self._what}: {self._so_far()}.")
            self._has_ended.wait(_TICK_SECONDS)

    def _show_bar(self) -> None:
        from rich.console import Console
        from rich.progress import BarColumn, Progress, TextColumn

        what, so_far = (TextColumn(f"{{task.fields[{name}]}}", markup=False) for name in ("what", "so_far"))
        console = Console(stderr=True)
        with Progress(
            what, BarColumn(), so_far, console=console, transient=True, redirect_stdout=False, redirect_stderr=False
        ) as bar:
            task = bar.add_task("", total=self._total, what=self._what, so_far=self._so_far())
            while not self._has_ended.wait(_TICK_SECONDS):
                bar.update(task, completed=self._done, so_far=self._so_far())

    def _so_far(self) -> str:
        done = min(self._done, self._total)
        amounts = (
            f"{done} of {self._total} {self._unit}" if self._unit else f"{decimal(done)} of {decimal(self._total)}"
        )
        return f"{amounts} after {format_duration(time.monotonic() - self._began)}"
