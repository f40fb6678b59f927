"""Makes the backend for a URL, with the cloud clients set up to suit a training process."""

import importlib
import inspect
import os
import random
import uuid
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from types import SimpleNamespace
from typing import Any

import fsspec
from fsspec.asyn import AsyncFileSystem

from lightning_preempt._errors import ConfigurationError
from lightning_preempt._store.backends import Backend, Filesystem, Folder
from lightning_preempt._store.buckets import Bucket
from lightning_preempt._store.failures import BusyError
from lightning_preempt._store.urls import CLOUDS, scheme_of

# These draw jitter from Python's global generator, on a background thread, so one retry would change the
# training's random numbers.
_DRAW_JITTER = {
    "azure": [
        "azure.core.pipeline.policies._authentication_async",
        "azure.storage.blob._shared.policies",
        "azure.storage.blob._shared.policies_async",
    ],
    "gcs": ["gcsfs.retry", "google.api_core.retry.retry_base", "google.auth._exponential_backoff"],
    "s3": ["botocore.retryhandler", "botocore.utils"],
}


# Older versions leave a forked rank an event loop with no thread.
if hasattr(os, "register_at_fork") and not hasattr(fsspec.asyn, "reset_after_fork"):
    os.register_at_fork(after_in_child=fsspec.asyn.reset_lock)


def require_driver(url: str) -> None:
    """Raises unless the package that serves `url` is installed. Makes no request."""
    scheme = scheme_of(url)
    try:
        fsspec.get_filesystem_class(scheme or "file")
    except (ImportError, ValueError) as error:
        if scheme in CLOUDS:
            fix = f'Install this package with its "{CLOUDS[scheme]}" extra: lightning-preempt[{CLOUDS[scheme]}].'
        elif scheme == "azureml":
            fix = "Install azureml-fsspec."
        elif isinstance(error, ImportError):
            fix = f"{error}."
        else:
            fix = "Use az://, gs://, s3:// or a folder, or install the fsspec package for that scheme."
        raise ConfigurationError(f"Nothing installed here can open {scheme}:// URLs. {fix}") from None


def connect(url: str, storage_options: Mapping[str, object]) -> Backend:
    scheme = scheme_of(url)
    if not scheme:
        return Folder()
    cloud = CLOUDS.get(scheme)
    if not cloud:
        return Filesystem(fsspec.url_to_fs(url, **{**storage_options, "use_listings_cache": False})[0])
    _keep_off_global_generator(cloud)
    make_client = partial(_CLIENTS[cloud], url, {**storage_options, "use_listings_cache": False})
    return Bucket(make_client(), cloud, make_client)


# In all three, `Store` does the retrying. The clients' own goes on for minutes and hides the cause behind a timeout.


def _azure(url: str, options: dict[str, Any]) -> AsyncFileSystem:
    # Before 2026.4, adlfs goes anonymous when it has only an account's name, and never tries the machine's identity.
    if "anon" not in _configured(url, options) and "AZURE_STORAGE_ANON" not in os.environ:
        options = {**options, "anon": False}
    fs = fsspec.url_to_fs(url, **options)[0]
    with suppress(AttributeError):
        fs.service_client._config.retry_policy.total_retries = 0
    return fs


def _gcs(url: str, options: dict[str, Any]) -> AsyncFileSystem:
    """Unless it is asked for by name, we pass over gcsfs's default class. That talks gRPC, which a fork can hang."""
    session = {"raise_for_status": _raise_if_busy, **(_configured(url, options).get("session_kwargs") or {})}
    options = {**options, "session_kwargs": session}
    if os.environ.get("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", "").lower() in ("true", "1"):
        fs = fsspec.url_to_fs(url, **options)[0]
    else:
        fs = importlib.import_module("gcsfs.core").GCSFileSystem(**options)
    fs._request = partial(inspect.unwrap(type(fs)._request), fs)
    return fs


async def _raise_if_busy(response: Any) -> None:
    if response.status in (429, 503):
        response.release()
        raise BusyError(response.status, dict(response.headers))


def _s3(url: str, options: dict[str, Any]) -> AsyncFileSystem:
    configured = _configured(url, options)
    config = {"max_pool_connections": 32, "retries": {"total_max_attempts": 1}}
    endpoints = [
        configured.get("endpoint_url"),
        (configured.get("client_kwargs") or {}).get("endpoint_url"),
        *map(os.environ.get, ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL")),
    ]
    # From 1.36, botocore adds checksums that many stores other than Amazon's reject.
    if (
        "amazonaws.com" not in next(filter(None, endpoints), "amazonaws.com")
        and "AWS_REQUEST_CHECKSUM_CALCULATION" not in os.environ
        and "request_checksum_calculation" in importlib.import_module("botocore.config").Config.OPTION_DEFAULTS
    ):
        config["request_checksum_calculation"] = "when_required"
    config.update(configured.get("config_kwargs") or {})
    fs = fsspec.url_to_fs(url, **{**options, "config_kwargs": config})[0]
    fs.retries = 1
    return fs


_CLIENTS = {"azure": _azure, "gcs": _gcs, "s3": _s3}


def _configured(url: str, options: dict[str, Any]) -> dict[str, Any]:
    """With what fsspec's own configuration adds."""
    merged: dict[str, Any] = fsspec.config.apply_config(fsspec.get_filesystem_class(scheme_of(url)), options)
    return merged


def _keep_off_global_generator(cloud: str) -> None:
    for name in ["aiohttp.connector", *_DRAW_JITTER[cloud]]:
        with suppress(ImportError):
            names = vars(importlib.import_module(name))
            if names.get("random") is random:
                names["random"] = SimpleNamespace(**{**vars(random), **_private_draws()})
            if names.get("uuid") is uuid:  # Without libuuid, uuid1 draws from the global generator too.
                names["uuid"] = SimpleNamespace(**{**vars(uuid), "uuid1": uuid.uuid4})


def _private_draws() -> dict[str, object]:
    generator = random.SystemRandom()
    return {name: getattr(generator, name) for name in ("random", "uniform", "randint", "randrange", "shuffle")}
