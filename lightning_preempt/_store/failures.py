"""Sorts the clients' many exceptions into a few kinds, and words them without secrets."""

import enum
import errno
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any

from lightning_preempt._log import printable
from lightning_preempt._secrets import redacted


class Failure(enum.Enum):
    """Why a request failed, in the words that the message uses."""

    MISSING = "not found"
    NO_CONTAINER = "the bucket or container does not exist"
    DENIED = "access denied"
    UNUSABLE = "the path cannot be used"
    FULL = "no space left"
    VANISHED = "the job's folder has vanished"
    NO_CREDENTIALS = "access denied, since no credentials could be fetched"
    BUSY = "the store is busy"
    BUG = "the client cannot make this request"
    TRANSIENT = "the store is unreachable or failing"


class BusyError(OSError):
    """For a client that would not pass the store's `Retry-After` on."""

    def __init__(self, status: int, headers: Mapping[str, str]) -> None:
        super().__init__(f"HTTP {status}")
        self.status_code = status
        self.headers = headers


class VanishedError(OSError):
    """A folder that was there is gone, as when its mount is."""


_CREDENTIAL_ERRORS = re.compile("Credential|Authentication|RefreshError")
_NO_CREDENTIALS = re.compile("NoCredentials|Credential(Retrieval|Unavailable)|MetadataRetrieval|DefaultCredentials")
_BUSY_TEXT = re.compile(r"ServerBusy|SlowDown|TooManyRequests|reduce your request rate|^(503|429)\b")
_BUGS = (TypeError, AttributeError, NameError, LookupError, AssertionError, NotImplementedError, ImportError)
_MAX_RETRY_AFTER_SECONDS = 120.0
_CREDENTIALS = {
    "azure": "Set AZURE_STORAGE_CONNECTION_STRING, or AZURE_STORAGE_ACCOUNT_NAME with a key or an identity",
    "gcs": "Set GOOGLE_APPLICATION_CREDENTIALS",
    "s3": "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE",
}


def classify(error: BaseException) -> Failure:
    chain = list(_causes(error))
    if any(re.search("ContainerNotFound|NoSuchBucket", str(link)) for link in chain):
        return Failure.NO_CONTAINER
    if any(_status(link) in (429, 503) or _BUSY_TEXT.search(str(link)) for link in chain):
        return Failure.BUSY
    if any(_NO_CREDENTIALS.search(type(link).__name__) for link in chain):
        return Failure.NO_CREDENTIALS
    if any(_is_denial(link) for link in chain):
        return Failure.DENIED
    if isinstance(error, VanishedError):
        return Failure.VANISHED
    if isinstance(error, FileNotFoundError) or getattr(error, "error_code", None) == "BlobNotFound":
        return Failure.MISSING
    code = getattr(error, "errno", None)
    if code in (errno.ENOSPC, errno.EDQUOT):
        return Failure.FULL
    if code in (errno.ENOTDIR, errno.EISDIR, errno.EEXIST, errno.EROFS, errno.ENAMETOOLONG, errno.ELOOP):
        return Failure.UNUSABLE
    is_bug = isinstance(chain[-1], _BUGS) or type(chain[-1]).__name__ in ("ValueError", "ParamValidationError")
    return Failure.BUG if is_bug and not any(map(_status, chain)) else Failure.TRANSIENT


def retry_after(error: BaseException) -> float:
    """The seconds that the store has asked for, if it has."""
    for link in _causes(error):
        response = getattr(link, "response", link)
        headers = _metadata(link).get("HTTPHeaders") or getattr(response, "headers", None) or {}
        text = next((str(value) for name, value in headers.items() if name.lower() == "retry-after"), "")
        with suppress(ValueError):
            seconds = float(text) if text.strip().isdecimal() else parsedate_to_datetime(text).timestamp() - time.time()
            return min(seconds, _MAX_RETRY_AFTER_SECONDS)
    return 0.0


def advice(failure: Failure, cloud: str | None) -> str:
    if failure in (Failure.DENIED, Failure.NO_CREDENTIALS) and cloud:
        return f"{_CREDENTIALS[cloud]}, or pass storage_options. The job must read, write, list and delete."
    return {
        Failure.DENIED: "Check the permissions: the job must read, write, list and delete.",
        Failure.NO_CONTAINER: "Create it, or correct its name.",
        Failure.FULL: "Free some space, or lower keep_last.",
        Failure.VANISHED: "If it lies on a mount, mount that again.",
        Failure.BUSY: "Save less often, or give the job a bucket or an account of its own.",
        Failure.BUG: "That is no outage. Check storage_options, and the versions of fsspec and of the store's package.",
        Failure.TRANSIENT: "Check the address, the network and the store's status.",
    }.get(failure, "Check that the path is a folder and can be written.")


def describe(error: BaseException, storage_options: Mapping[str, object]) -> str:
    """One line about `error` that is safe to log."""
    if isinstance(error, TimeoutError) and not str(error):
        return "no answer in time"
    text = redacted(str(error), storage_options)
    return printable(f"{type(error).__name__}: {text.strip().partition(chr(10))[0][:300]}")


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _metadata(error: BaseException) -> Mapping[str, Any]:
    """Of a botocore error."""
    response = getattr(error, "response", None)
    return response.get("ResponseMetadata", {}) if isinstance(response, dict) else {}


def _status(error: BaseException) -> object:
    return getattr(error, "status_code", None) or getattr(error, "code", None) or _metadata(error).get("HTTPStatusCode")


def _is_denial(error: BaseException) -> bool:
    return (
        isinstance(error, PermissionError)
        or _status(error) in (401, 403)
        or bool(_CREDENTIAL_ERRORS.search(type(error).__name__))
        # S3 gives these a 400, which for a HEAD has no body to say why.
        or bool(re.search(r"\((InvalidToken|TokenRefreshRequired)\)|\(400\) when calling the Head", str(error)))
        or str(error).startswith("Forbidden")  # gcsfs raises a bare OSError for a 403.
    )
