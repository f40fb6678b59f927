"""A store that cannot be used says why, and never looks empty."""

import base64
import errno
import random
import traceback

import fsspec
import pytest

from lightning_preempt import ConfigurationError, PreemptCheckpoint, StoreError, list_checkpoints
from lightning_preempt._store import backends, failures
from lightning_preempt._store.store import Store
from tests.support.link import Link
from tests.support.servers import free_port
from tests.support.training import Script

WRONG_SECRET = base64.b64encode(b"not the secret at all").decode()
CLOUDS = ["azure", "gcs", "s3"]
pytestmark = pytest.mark.usefixtures("impatient")


def assert_refused(place, *words):
    with pytest.raises(StoreError, match=words[0]):
        list_checkpoints(place.url, storage_options=place.options)
    return (
        Script()
        .launch(place.url, storage_options=place.options, max_outage=0.1)
        .refused(*words, "No training was done")
    )


@pytest.mark.parametrize("kind", CLOUDS)
def test_missing_container(kind, start_server):
    assert_refused(start_server(kind).place("runs", bucket="absent"), "container does not exist", "Create it")


@pytest.mark.parametrize(("kind", "fix"), [("azure", "AZURE_STORAGE_CONNECTION_STRING"), ("s3", "AWS_ACCESS_KEY_ID")])
def test_bad_credentials(kind, fix, start_server):
    run = assert_refused(start_server(kind).place("runs", secret=WRONG_SECRET), "access denied", fix)
    assert WRONG_SECRET not in run.output


@pytest.mark.parametrize("kind", CLOUDS)
def test_nobody_listens(kind, start_server):
    assert_refused(start_server(kind).place("runs", port=free_port()), "unreachable", "Check the address")


@pytest.mark.parametrize("kind", CLOUDS)
def test_silent_server(kind, start_server):
    server = start_server(kind)
    with Link(server.port, fault="silent") as link, pytest.raises(StoreError, match="no answer in time"):
        Store.open(*server.place("runs", port=link.port)).put("x", b"1")


@pytest.mark.parametrize("kind", CLOUDS)
@pytest.mark.parametrize("fault", ["reset", "503", "429"])
def test_passing_fault_is_retried_without_touching_the_global_generator(kind, fault, start_server):
    server = start_server(kind)
    with Link(server.port, fault=fault) as link:
        store = Store.open(*server.place(f"retry-{fault}", port=link.port))
        before = random.getstate()
        # On a busy machine, the first try can time out while the client is still starting.
        store.reporting_retries(lambda: link.faults_dealt and setattr(link, "fault", None)).put("x", b"1")
        assert link.faults_dealt
        assert store.get("x") == b"1"
        assert random.getstate() == before


def test_dirpath_that_is_a_file(tmp_path):
    (tmp_path / "file").touch()
    Script().launch(tmp_path / "file").refused("cannot be used", "is a folder")


def test_unreadable_folder_is_not_an_empty_one(tmp_path, monkeypatch):
    def scandir(path):
        raise PermissionError(errno.EACCES, "Permission denied")

    with monkeypatch.context() as patch:
        patch.setattr(backends.os, "scandir", scandir)
        with pytest.raises(StoreError, match="access denied"):
            list_checkpoints(tmp_path)


def test_missing_extra_is_named_at_construction(monkeypatch):
    def missing(protocol):
        raise ImportError("Install s3fs")

    monkeypatch.setattr(fsspec, "get_filesystem_class", missing)
    with pytest.raises(ConfigurationError, match=r"lightning-preempt\[s3\]"):
        PreemptCheckpoint("s3://bucket/runs", job_id="1")


def test_sas_token_reaches_no_traceback(start_server):
    token = "sv=2024&sig=" + "VERY" + "SECRET%3D"
    port = free_port()
    options = {"connection_string": f"BlobEndpoint=http://127.0.0.1:{port}/test;SharedAccessSignature={token}"}
    with pytest.raises(StoreError) as caught:
        Store.open("az://ckpt/runs", options).put("x")
    assert caught.value.__context__ is None
    assert "VERYSECRET" not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize(
    "text",
    [
        "GET /c?sv=1&sig=hunter22&x=1",
        "AccountKey=hunter22;",
        "X-Amz-Signature=hunter22",
        "Bearer hunter22",
        "got opensesame",
    ],
)
def test_secrets_are_redacted(text):
    described = failures.describe(OSError(text), {"client_kwargs": {"secret": "opensesame"}})
    assert "***" in described
    assert "hunter22" not in described
    assert "opensesame" not in described
