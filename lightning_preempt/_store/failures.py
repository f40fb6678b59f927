"""Sorts the clients' many exceptions into a few kinds, and words them without secrets."""

import enum
import errno
import os
import re
from collections.abc import Iterator, Mapping

from lightning_preempt._log import printable


class Failure(enum.Enum):
    """Why a request failed, in the words that the message uses."""

    MISSING = "not found"
    NO_CONTAINER = "the bucket or container does not exist"
    DENIED = "access denied"
    UNUSABLE = "the path cannot be used"
    FULL = "no space left"
    VANISHED = "the job's folder has vanished"
    TRANSIENT = "the store is unreachable or failing"


class VanishedError(OSError):
    """A folder that was there is gone, as when its mount is."""


_CREDENTIAL_ERRORS = re.compile("Credential|Authentication|RefreshError")
_SECRET_NAME = re.compile("key|secret|token|passw|credential|connection_string|sig", re.IGNORECASE)
_SECRET_IN_TEXT = re.compile(
    r"((?:sig|signature|accountkey|credential|token|password)(?:=|%3D)|Bearer )[^&;\s'\"]+", re.IGNORECASE
)
_CREDENTIALS = {
    "azure": "Set AZURE_STORAGE_CONNECTION_STRING, or AZURE_STORAGE_ACCOUNT_NAME with a key or an identity",
    "gcs": "Set GOOGLE_APPLICATION_CREDENTIALS",
    "s3": "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE",
}


def classify(error: BaseException) -> Failure:
    chain = list(_causes(error))
    if any(re.search("ContainerNotFound|NoSuchBucket", str(link)) for link in chain):
        return Failure.NO_CONTAINER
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
    return Failure.TRANSIENT


def advice(failure: Failure, cloud: str | None) -> str:
    if failure is Failure.DENIED and cloud:
        return f"{_CREDENTIALS[cloud]}, or pass storage_options. The job must read, write, list and delete."
    return {
        Failure.DENIED: "Check the permissions: the job must read, write, list and delete.",
        Failure.NO_CONTAINER: "Create it, or correct its name.",
        Failure.FULL: "Free some space, or lower keep_last.",
        Failure.VANISHED: "If it lies on a mount, mount that again.",
        Failure.TRANSIENT: "Check the address, the network and the store's status.",
    }.get(failure, "Check that the path is a folder and can be written.")


def describe(error: BaseException, storage_options: Mapping[str, object]) -> str:
    """One line about `error` that is safe to log."""
    if isinstance(error, TimeoutError) and not str(error):
        return "no answer in time"
    text = str(error)
    clouds_variables = {k: v for k, v in os.environ.items() if k.startswith(("AZURE_", "AWS_", "FSSPEC_"))}
    for secret in sorted({*_secrets(storage_options), *_secrets(clouds_variables)}, key=len, reverse=True):
        text = text.replace(secret, "***")
    text = _SECRET_IN_TEXT.sub(r"\1***", text)
    return printable(f"{type(error).__name__}: {text.strip().partition(chr(10))[0][:300]}")


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _is_denial(error: BaseException) -> bool:
    statuses = [getattr(error, name, None) for name in ("status_code", "code")]
    return (
        isinstance(error, PermissionError)
        or any(status in (401, 403) for status in statuses)
        or bool(_CREDENTIAL_ERRORS.search(type(error).__name__))
        or bool(re.search(r"\((InvalidToken|TokenRefreshRequired)\)", str(error)))  # S3 gives these a 400.
        or str(error).startswith("Forbidden")  # gcsfs raises a bare OSError for a 403.
    )


def _secrets(options: Mapping[str, object]) -> Iterator[str]:
    for name, value in options.items():
        if isinstance(value, Mapping):
            yield from _secrets(value)
        elif isinstance(value, str) and len(value) > 5 and _SECRET_NAME.search(str(name)):
            yield value
