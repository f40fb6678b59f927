"""Makes the backend for a URL, with the cloud clients set up to suit a training process."""

import importlib
import random
import uuid
from collections.abc import Mapping
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

import fsspec

from lightning_preempt._errors import ConfigurationError
from lightning_preempt._store.backends import Backend, Filesystem, Folder
from lightning_preempt._store.buckets import Bucket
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
    options: dict[str, Any] = {**storage_options, "use_listings_cache": False}
    # `Store` does the retrying. The clients' own goes on for minutes and hides the cause behind a timeout.
    if cloud == "s3":
        theirs = options.get("config_kwargs") or fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
        options["config_kwargs"] = {"max_pool_connections": 32, "retries": {"total_max_attempts": 1}, **theirs}
    fs = fsspec.url_to_fs(url, **options)[0]
    if cloud == "s3":
        fs.retries = 1
    if cloud == "azure":
        with suppress(AttributeError):
            fs.service_client._config.retry_policy.total_retries = 0
    return Bucket(fs, cloud)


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
