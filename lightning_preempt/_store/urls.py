"""Turns what users type into one canonical URL, and refuses spellings that fsspec would silently misread."""

import os
import re
from typing import NoReturn
from urllib.parse import unquote

import psutil

from lightning_preempt._errors import ConfigurationError
from lightning_preempt._log import printable

CLOUDS = {"az": "azure", "abfs": "azure", "abfss": "azure", "gs": "gcs", "gcs": "gcs", "s3": "s3", "s3a": "s3"}

_ALIASES = {"azure": "az", "wasb": "abfss", "wasbs": "abfss", "s3n": "s3"}
_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+)://(.*)", re.DOTALL)
_COLLAPSED = re.compile(rf"(?:^|/)({'|'.join([*CLOUDS, *_ALIASES, 'https?', 'azureml'])}):[/\\]+(.*)", re.IGNORECASE)
_WITHOUT_COLON = re.compile(rf"({'|'.join([*CLOUDS, *_ALIASES])});?//(.*)", re.IGNORECASE | re.DOTALL)
_AZURE_HOST = re.compile(r"([^.@]+)\.(?:blob|dfs)\.core\.windows\.net")
_BUCKET = re.compile(r"([^\[\]]*@)?[^\[\]@:][^\[\]@]*")  # No brackets, as around a placeholder.
_S3_HOST = re.compile(r"(?:(.+)\.)?s3(?:[.-][a-z0-9-]+)?\.amazonaws\.com")


def scheme_of(url: str) -> str:
    """The empty string for a local path."""
    match = _URL.fullmatch(url)
    return match[1].lower() if match else ""


def is_same_kind(url: str, other: str) -> bool:
    """Whether the `storage_options` of one are meant for the other's kind of store."""
    return len({CLOUDS.get(scheme, scheme) for scheme in map(scheme_of, (url, other))}) == 1


def normalize(location: object, argument: str = "url") -> str:
    """Returns an absolute local path, or a URL with a lower-case scheme and no trailing slash."""
    text = os.fspath(location) if isinstance(location, str | os.PathLike) else None
    if not isinstance(text, str) or not text.strip():
        raise ConfigurationError(f"{argument} must be a folder or a URL such as s3://bucket/runs, and not empty.")
    if re.match(r"\w+::", text):
        _refuse(argument, "is a chained URL, and a cache in between could serve stale data", "Use the store's own URL")
    match = _URL.fullmatch(text.strip())
    if not match:
        return _local(text if os.path.exists(text) else text.strip(), argument)
    scheme = match[1].lower()
    rest = match[2]
    if scheme in ("file", "local"):
        path = rest.removeprefix("localhost")
        return _local(path if os.path.exists(path) else unquote(path, errors="surrogateescape"), argument)
    _refuse_secrets(rest, argument)
    host, _, path = rest.partition("/")
    parts = [part for part in path.split("/") if part not in ("", ".")]
    if ".." in parts:
        _refuse(argument, "has '..' in it, which a bucket takes as a name", "Write the path out")
    _refuse_misspelling(scheme, host, "/".join(parts), argument)
    return f"{scheme}://{'/'.join([host, *parts])}"


def _local(text: str, argument: str) -> str:
    if collapsed := _COLLAPSED.search(text):
        _refuse_secrets(collapsed[2], argument)
        _refuse(
            argument,
            "is a URL that lost a slash, as happens in pathlib.Path, and would become a local folder",
            f"Pass the string {collapsed[1].lower()}://{collapsed[2]}",
        )
    if (mistyped := _WITHOUT_COLON.fullmatch(text)) and not os.path.exists(text):
        _refuse_secrets(mistyped[2], argument)
        _refuse(argument, "lacks the colon of a URL", f"Write {mistyped[1].lower()}://{mistyped[2]}")
    return os.path.abspath(os.path.expanduser(text))


def _refuse_secrets(rest: str, argument: str) -> None:
    """These messages never repeat the URL."""
    if "?" in rest or "#" in rest:
        _refuse(
            argument,
            "has a '?' or '#', and what follows would become part of a name",
            "Remove it; pass a SAS token in AZURE_STORAGE_SAS_TOKEN or as storage_options={'sas_token': ...}",
        )
    if re.match(r"[^/@]*:[^@]*@", rest) and not re.match(r"[^/@]*:\d+/", rest):
        _refuse(argument, "has a password in it, which would reach the logs", "Pass it in storage_options")


def _refuse_misspelling(scheme: str, host: str, path: str, argument: str) -> None:
    cloud = CLOUDS.get(_ALIASES.get(scheme, scheme))
    web = scheme in ("http", "https")
    if (cloud == "azure" or web) and (account := _AZURE_HOST.fullmatch(host)):
        container, _, folder = path.partition("/")
        right = f"abfss://{container or 'CONTAINER'}@{account[1]}.dfs.core.windows.net/{folder}"
    elif (cloud == "s3" or web) and (bucket := _S3_HOST.fullmatch(host)):
        right = f"s3://{bucket[1]}/{path}" if bucket[1] else f"s3://{path}"
    elif (cloud == "gcs" or web) and host in ("storage.googleapis.com", "storage.cloud.google.com"):
        right = f"gs://{path}"
    elif scheme in _ALIASES:
        right = f"{_ALIASES[scheme]}://{host.replace('.blob.', '.dfs.')}/{path}"
    elif web:
        _refuse(argument, "is a web address, which cannot be written or listed", "Use az://, gs://, s3:// or a folder")
    elif cloud and not _BUCKET.fullmatch(host):
        _refuse(argument, "names no bucket or container", f"Write {scheme}://BUCKET/{path}")
    else:
        return
    _refuse(argument, "is spelled in a way that fsspec does not read as this store", f"Write {right.rstrip('/')}")


def _refuse(argument: str, cause: str, fix: str) -> NoReturn:
    raise ConfigurationError(f"{argument} {cause}. {printable(fix)}")


def is_in_bucket(url: str) -> bool:
    """Or in a FUSE mount, which is most often of one."""
    if scheme_of(url):
        return True
    path = os.path.realpath(url)
    mounts = [
        each
        for each in psutil.disk_partitions(all=True)
        if os.path.commonpath([path, each.mountpoint]) == each.mountpoint
    ]
    kind = max(mounts, key=lambda each: len(each.mountpoint)).fstype if mounts else ""
    return kind.startswith("fuse") and not kind.endswith(("overlayfs", "blk"))
