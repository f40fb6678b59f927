"""All requests to storage. Every call is bounded in time, retried by one policy, and fails in plain words."""

import random
import secrets
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TypeVar

import tenacity

from lightning_preempt._errors import StoreError
from lightning_preempt._log import printable
from lightning_preempt._store import clients, names
from lightning_preempt._store.backends import Backend, Bytes
from lightning_preempt._store.failures import Failure, advice, classify, describe
from lightning_preempt._store.threads import AbandonedError, in_background, with_timeout
from lightning_preempt._store.urls import CLOUDS, scheme_of

T = TypeVar("T")

# With shards of 16 to 32 MiB and at most one copy of each, this bounds the memory in flight.
PARALLEL_REQUESTS = 16
_SLOWEST_BYTES_PER_SECOND = 200_000
_CONNECT_SECONDS = 20
_jitter = random.SystemRandom()  # The global generator belongs to the training.


@dataclass(frozen=True)
class RetryPolicy:
    """How long one try of a request may take, and how often it is tried."""

    seconds: float
    tries: int
    first_pause: float = 0.25


DEFAULT_RETRIES = RetryPolicy(seconds=60, tries=5)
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

    def with_few_retries(self) -> "Store":
        return replace(self, retries=FEW_RETRIES)

    def with_short_timeouts(self) -> "Store":
        return replace(self, retries=SHORT_TIMEOUTS)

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

    def reporting_retries(self, on_retry: Callable[[], None]) -> "Store":
        return replace(self, on_retry=on_retry)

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

    def list(self) -> dict[str, int]:
        """The size of every object at any depth, by key."""
        return self._try("list", 0, lambda timeout: self.backend.list(self.url, timeout))

    def delete(self, key: str) -> None:
        with suppress(MissingObjectError):
            self._try("delete from", 0, lambda timeout: self.backend.delete(self._path(key), timeout))

    def delete_if_empty(self) -> None:
        """Removes the folder itself, where the store has folders."""
        with suppress(Exception):
            self.backend.delete(self._path(""), self.retries.seconds)

    def _path(self, key: str) -> str:
        return f"{self.url}{key}" if self.url.endswith("/") else f"{self.url}/{key}"

    def _try(self, verb: str, size: int, operation: Callable[[float], T]) -> T:
        pause = self.retries.first_pause
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(_is_worth_retrying),
            stop=tenacity.stop_after_attempt(self.retries.tries),
            wait=lambda state: pause * 2 ** (state.attempt_number - 1) * _jitter.uniform(1, 2),
            before_sleep=lambda _: self.on_retry(),
            reraise=True,
        )
        try:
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
        raise StoreError(f"Cannot {verb} {self}: {failure.value} ({cause}). {advice(failure, cloud)}")

    def _with_fresh_credentials(self, operation: Callable[[float], T], size: int) -> T:
        """A client reads its credentials once, and a month-long job outlives them."""
        began = time.monotonic()
        timeout = self.retries.seconds + size / _SLOWEST_BYTES_PER_SECOND
        try:
            return operation(timeout)
        except Exception as error:
            if classify(error) is not Failure.DENIED or not self._reconnect(began):
                raise
        return operation(timeout)

    def _reconnect(self, failed_at: float) -> bool:
        with suppress(Exception):
            return with_timeout(lambda: self.backend.reconnect(failed_at), self.retries.seconds)
        return False


def _is_worth_retrying(error: BaseException) -> bool:
    # If a retry succeeded, the abandoned call could later spoil a committed file, or tensors that are in use.
    return (
        isinstance(error, Exception) and not isinstance(error, AbandonedError) and classify(error) is Failure.TRANSIENT
    )
