"""All requests to storage. Every call is bounded in time, retried by one policy, and fails in plain words."""

import math
import random
import secrets
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TypeVar

import tenacity

from lightning_preempt import _activity
from lightning_preempt._durations import format_duration
from lightning_preempt._errors import RequestError, StoreError
from lightning_preempt._log import log, printable
from lightning_preempt._store import clients, names
from lightning_preempt._store.backends import Backend, Bytes
from lightning_preempt._store.failures import Failure, advice, classify, describe, retry_after
from lightning_preempt._store.threads import AbandonedError, in_background, with_timeout
from lightning_preempt._store.throttle import Throttle
from lightning_preempt._store.urls import CLOUDS, scheme_of

T = TypeVar("T")

# With shards of up to 32 MiB and at most one copy of each, this bounds the memory in flight.
PARALLEL_REQUESTS = 16
_SLOWEST_BYTES_PER_SECOND = 200_000
_CONNECT_SECONDS = 20
_LONGEST_PAUSE_SECONDS = 4.0  # Before the jitter, which may double it.
_jitter = random.SystemRandom()  # The global generator belongs to the training.


@dataclass(frozen=True)
class RetryPolicy:
    """How long one try of a request may take, and how often it is tried at least."""

    seconds: float
    tries: int
    first_pause: float = 0.25
    seconds_if_busy: float = 0.0  # It goes on trying for this long,
    seconds_if_away: float = 0.0  # or for this long.

    def allows_another(self, error: BaseException | None, tries: int, waited: float) -> bool:
        # If a retry succeeded, an abandoned call could later spoil a committed file, or tensors that are in use.
        if not isinstance(error, Exception) or isinstance(error, AbandonedError):
            return False
        # A client that loses its connection at a bad moment may fail like one with a bug, but only once.
        patience = {
            Failure.BUSY: self.seconds_if_busy,
            Failure.TRANSIENT: self.seconds_if_away,
            Failure.NO_CREDENTIALS: 0,
            Failure.BUG: 0,
        }
        failure = classify(error)
        return failure in patience and (tries < self.tries or waited < patience[failure])


DEFAULT_RETRIES = RetryPolicy(seconds=60, tries=5, seconds_if_busy=120)
SHORT_TIMEOUTS = RetryPolicy(seconds=1, tries=1)
FEW_RETRIES = RetryPolicy(seconds=10, tries=3)


class MissingObjectError(StoreError):
    """The store answered that it has no such object."""


@dataclass(frozen=True)
class Store:
    """The objects below one URL. Not fork-safe: open it in the process that uses it."""

    url: str
    backend: Backend = field(repr=False)
    storage_options: Mapping[str, object] = field(repr=False)
    retries: RetryPolicy
    on_retry: Callable[[], None] = field(default=lambda: None, repr=False)
    sleep: Callable[[float], None] = field(default=time.sleep, repr=False)  # Between two tries. It may raise.
    throttle: Throttle = field(default_factory=Throttle, repr=False, compare=False)
    is_work: bool = True  # Then a request shows that the process does not hang.

    @classmethod
    def open(cls, url: str, storage_options: Mapping[str, object] | None = None) -> "Store":
        """`url` comes from `urls.normalize`."""
        options = storage_options or {}
        clients.require_driver(url)
        try:
            backend = with_timeout(lambda: clients.connect(url, options), _CONNECT_SECONDS)
        except Exception as error:
            cause = describe(error, options)
        else:
            return cls(url, backend, options, DEFAULT_RETRIES)
        fix = advice(Failure.DENIED, CLOUDS.get(scheme_of(url)))
        raise StoreError(f"Cannot connect to {printable(url)} ({cause}). {fix}")

    def __str__(self) -> str:
        return printable(self.url)

    def __truediv__(self, key: str) -> "Store":
        return replace(self, url=self._path(key))

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]

    @property
    def parent(self) -> "Store":
        return replace(self, url=self.url.rpartition("/")[0] or "/")

    def beside(self, name: str) -> "Store":
        return self.parent / name

    def with_patience(self, seconds: float | None) -> "Store":
        """It waits that long for a store that is busy or away, and with `None` for ever."""
        seconds = math.inf if seconds is None else seconds
        return replace(self, retries=replace(self.retries, seconds_if_busy=seconds, seconds_if_away=seconds))

    def with_few_retries(self) -> "Store":
        return replace(self, retries=FEW_RETRIES)

    def with_short_timeouts(self) -> "Store":
        return replace(self, retries=SHORT_TIMEOUTS)

    def for_heartbeat(self) -> "Store":
        """Its requests are no progress, and their failures no outage."""
        return replace(self.with_few_retries().reporting_retries(lambda: None), is_work=False)

    def pin(self) -> None:
        """From now on, a write fails if this folder has vanished, as it does with its mount."""
        self.backend.pin(self.url)

    def answers(self, seconds: float) -> bool:
        """Whether a small write gets through in that time. A store that is throttling refuses some."""
        token = secrets.token_hex(8)
        deadline = time.monotonic() + seconds
        while (left := deadline - time.monotonic()) > 0:
            probes = replace(self / names.PROBES, retries=RetryPolicy(left, tries=1))
            with suppress(StoreError):
                probes.put(token)
                in_background(partial(probes.delete, token))
                return True
            time.sleep(seconds / 20)
        return False

    def reporting_retries(self, on_retry: Callable[[], None], sleep: Callable[[float], None] = time.sleep) -> "Store":
        return replace(self, on_retry=on_retry, sleep=sleep)

    def put(self, key: str, *chunks: Bytes) -> str | None:
        """Returns the object's version, where it can be copied."""
        size = sum(len(chunk) for chunk in chunks)
        return self._try("write to", size, lambda timeout: self.backend.put(self._path(key), chunks, timeout))

    def put_private(self, key: str, data: Bytes) -> None:
        """Only its owner can read it, where the store has such a thing."""
        self._try("write to", len(data), lambda timeout: self.backend.put_private(self._path(key), [data], timeout))

    def get(self, key: str, expected_size: int = 0) -> bytes:
        return self._try("read from", expected_size, lambda timeout: self.backend.get(self._path(key), timeout))

    def get_into(self, key: str, buffers: Sequence[memoryview]) -> int:
        size = sum(map(len, buffers))
        return self._try("read from", size, lambda timeout: self.backend.get_into(self._path(key), buffers, timeout))

    def copy(self, source: "Store", source_key: str, version: str, key: str, size: int) -> str | None:
        """Copies within the store, and returns the copy's version. After `None`, upload instead."""
        if source.backend != self.backend:
            return None
        try:
            return self.backend.copy(source._path(source_key), version, self._path(key), size, self.retries.seconds)
        except Exception:
            return None

    def folders(self) -> list[str]:
        """The names of those just below."""
        return sorted(self._list(only_folders=True))

    def list(self) -> dict[str, int]:
        """The size of every object at any depth, by key."""
        return self._list(only_folders=False)

    def is_object(self) -> bool:
        with suppress(MissingObjectError):
            return self._try("read from", 0, partial(self.backend.is_object, self.url))
        return False

    def delete(self, key: str) -> None:
        with suppress(MissingObjectError):
            self._try("delete from", 0, lambda timeout: self.backend.delete(self._path(key), timeout))

    def delete_if_empty(self) -> None:
        """Removes the folder itself, where the store has folders."""
        with suppress(Exception):
            self.backend.delete(self._path(""), self.retries.seconds)

    def _list(self, *, only_folders: bool) -> dict[str, int]:
        """Each page has its own time limit and its own tries."""
        found: dict[str, int] = {}
        token = None
        while True:
            page = self._try("list", 0, partial(self.backend.list, self.url, token, only_folders))
            found.update(page.entries)
            token = page.next
            if not token:
                return found

    def _path(self, key: str) -> str:
        return f"{self.url}{key}" if self.url.endswith("/") else f"{self.url}/{key}"

    def _try(self, verb: str, size: int, operation: Callable[[float], T]) -> T:
        began = time.monotonic()

        def error_of(state: tenacity.RetryCallState) -> BaseException | None:
            return state.outcome.exception() if state.outcome else None

        retrying = tenacity.Retrying(
            retry=lambda state: self.retries.allows_another(
                error_of(state), state.attempt_number, time.monotonic() - began
            ),
            wait=lambda state: self._pause(error_of(state), state.attempt_number),
            before_sleep=lambda state: self._note_retry(verb, error_of(state), state.attempt_number),
            sleep=self.sleep,
        )
        try:
            with _activity.waiting_for_store() if self.is_work else nullcontext():
                return retrying(lambda: self._with_fresh_credentials(operation, size))
        except Exception as error:
            failure = classify(error)
            cause = describe(error, self.storage_options)
        # Raised out here, so that the client's exception, which may quote a token, is not chained to ours.
        cloud = CLOUDS.get(scheme_of(self.url))
        if failure is Failure.MISSING and verb in ("read from", "delete from"):
            raise MissingObjectError(f"Cannot {verb} {self}: {failure.value} ({cause}).")
        if failure is Failure.MISSING and cloud:
            failure = Failure.NO_CONTAINER
        kind = RequestError if failure is Failure.BUG else StoreError
        raise kind(f"Cannot {verb} {self}: {failure.value} ({cause}). {advice(failure, cloud)}")

    def _pause(self, error: BaseException | None, tries: int) -> float:
        own = min(self.retries.first_pause * 2.0 ** min(tries - 1, 30), _LONGEST_PAUSE_SECONDS)
        return max(own * _jitter.uniform(1, 2), retry_after(error) if error else 0)

    def _note_retry(self, verb: str, error: BaseException | None, tries: int) -> None:
        self.on_retry()
        if error and tries >= self.retries.tries and self.throttle.is_note_due():
            failure = classify(error)
            limit = self.retries.seconds_if_busy if failure is Failure.BUSY else self.retries.seconds_if_away
            log.warning(
                f"Cannot {verb} {self} yet: {failure.value} ({describe(error, self.storage_options)}). Waiting for it"
                f"{'' if limit == math.inf else f', for up to {format_duration(limit)}'}. {advice(failure, None)}"
            )

    def _throttled(self, operation: Callable[[float], T], timeout: float) -> T:
        with self.throttle.turn(timeout if self.retries.tries > 1 else 0):  # A probe does not queue.
            sent_at = time.monotonic()
            try:
                return operation(timeout)
            except Exception as error:
                if classify(error) is Failure.BUSY:
                    self.throttle.note_busy(sent_at)
                raise

    def _with_fresh_credentials(self, operation: Callable[[float], T], size: int) -> T:
        """A client reads its credentials once, and a month-long job outlives them."""
        began = time.monotonic()
        timeout = self.retries.seconds + size / _SLOWEST_BYTES_PER_SECOND
        try:
            return self._throttled(operation, timeout)
        except Exception as error:
            if classify(error) not in (Failure.DENIED, Failure.NO_CREDENTIALS) or not self._reconnect(began):
                raise
        return self._throttled(operation, timeout)

    def _reconnect(self, failed_at: float) -> bool:
        with suppress(Exception):
            return with_timeout(lambda: self.backend.reconnect(failed_at), self.retries.seconds)
        return False
