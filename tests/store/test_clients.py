"""How the cloud clients are set up, and what the real services have that the emulators lack."""

import importlib
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import fsspec
import pytest
from azure.core.credentials import AzureSasCredential

from lightning_preempt import StoreError
from lightning_preempt._store.store import Store
from tests.support import servers
from tests.support.attempts import save, start_attempt

pytestmark = pytest.mark.core


@pytest.mark.parametrize(
    ("options", "variable", "uses_identity"), [({}, None, True), ({"anon": True}, None, False), ({}, "true", False)]
)
def test_azure_account_name_alone_uses_the_machines_identity(options, variable, uses_identity, monkeypatch):
    """The identity is a stand-in, and no request is made."""
    azure, asked = fsspec.get_filesystem_class("az"), []
    monkeypatch.setattr(
        azure,
        "_get_default_azure_credential",
        lambda *_, **__: (asked.append(1), (AzureSasCredential("none"), None))[1],
    )
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT_NAME", "account")
    if variable:
        monkeypatch.setenv("AZURE_STORAGE_ANON", variable)
    Store.open("az://container/runs", {**options, "skip_instance_cache": True, "account_host": "127.0.0.1:1"})
    assert bool(asked) == uses_identity


def test_azure_folders_of_a_hierarchical_namespace_go_with_their_checkpoints(open_place):
    """Such an account shows each folder as an empty blob with this metadata."""
    url, options = open_place("azure")
    manager, _ = start_attempt(url, storage_options=options, keep_last=1)
    backend = manager.job.store.backend

    def upload(store, **metadata):
        fsspec.asyn.sync(backend._fs.loop, backend._blob(store.url).upload_blob, b"", metadata=metadata)

    def exists(store):
        return fsspec.asyn.sync(backend._fs.loop, backend._blob(store.url).exists)

    folders = []
    for step, metadata in enumerate([{"hdi_isfolder": "true"}, {"mine": "true"}, {"hdi_isfolder": "true"}], 1):
        folders.append(manager.job.folder(save(manager, step).committed))
        upload(folders[-1], **metadata)
    assert start_attempt(url, storage_options=options)[1] == 3
    assert [exists(folder) for folder in folders] == [False, True, True]


def test_azure_refuses_a_shard_that_is_corrupted_on_its_way(open_place, monkeypatch):
    async def flipped(chunks):
        yield b"b" + bytes(chunks[0])[1:]

    store, shard = Store.open(*open_place("azure")), b"a" * (2 << 20)
    store.put("whole", shard[:5], memoryview(shard)[5:])
    assert store.get("whole") == shard
    monkeypatch.setattr("lightning_preempt._store.buckets._slices", flipped)
    with pytest.raises(StoreError):
        store.with_short_timeouts().put("flipped", shard)
    assert store.list().keys() == {"whole"}


def test_gcs_folder_is_deleted_through_the_folders_api():
    requests = []

    class Folders(BaseHTTPRequestHandler):
        def do_DELETE(self):
            requests.append(self.path)
            self.send_response(503)  # It is tried once, since most buckets have no folders.
            self.end_headers()
            self.wfile.write(json.dumps({"error": {"code": 503, "message": "no"}}).encode())

    with HTTPServer(("127.0.0.1", 0), Folders) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        Store.open("gs://bucket/runs/a", servers.options("gcs", server.server_port)).delete_if_empty()
        server.shutdown()
    assert requests == ["/storage/v1/b/bucket/folders/runs%2Fa%2F"]


@pytest.mark.parametrize("is_asked_for", [False, True])
def test_gcsfs_default_class_is_used_only_when_asked_for(is_asked_for, monkeypatch):
    """A stand-in takes the place of the real one, whose gRPC would get past the suite's guard."""
    plain = fsspec.get_filesystem_class("gs")
    with monkeypatch.context() as patch:
        patch.setitem(
            importlib.import_module("fsspec.registry")._registry, "gs", default := type("Default", (plain,), {})
        )
        patch.delenv("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT")
        if is_asked_for:
            patch.setenv("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", "true")
        store = Store.open("gs://bucket/runs", servers.options("gcs", 1))
    assert type(store.backend._fs) is (default if is_asked_for else plain)


@pytest.mark.parametrize(("variable", "is_sent"), [(None, False), ("when_supported", True)])
def test_store_other_than_amazons_gets_no_checksum_header_that_it_may_reject(variable, is_sent, monkeypatch):
    pytest.importorskip("botocore", "1.36")
    headers = []

    class Objects(BaseHTTPRequestHandler):
        def do_PUT(self):
            headers.extend(name.lower() for name in self.headers)
            self.send_response(200)
            self.send_header("Content-Length", "0")
            self.end_headers()

    if variable:
        monkeypatch.setenv("AWS_REQUEST_CHECKSUM_CALCULATION", variable)
    with HTTPServer(("127.0.0.1", 0), Objects) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        Store.open("s3://bucket/runs", servers.options("s3", server.server_port)).put("empty")
        server.shutdown()
    assert ("x-amz-sdk-checksum-algorithm" in headers) == is_sent


@pytest.mark.parametrize("kind", ["azure", "s3"])
def test_credentials_are_read_again_when_the_store_denies_the_old_ones(kind, open_place, tmp_path, monkeypatch):
    url, options = open_place(kind)

    def rotate(secret):
        if kind == "azure":
            monkeypatch.setenv(
                "AZURE_STORAGE_CONNECTION_STRING", options["connection_string"].replace(servers.SECRET, secret)
            )
        else:
            (tmp_path / "keys").write_text(f"[default]\naws_access_key_id=test\naws_secret_access_key={secret}\n")

    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "keys"))
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_PROFILE"):
        monkeypatch.delenv(name, raising=False)
    rotate("ZXhwaXJlZA==")
    store = Store.open(url, {"endpoint_url": options["endpoint_url"]} if kind == "s3" else {})
    try:
        with pytest.raises(StoreError, match="access denied"):
            store.put("a", b"1")
        rotate(servers.SECRET)
        store.put("a", b"1")
        assert store.list() == {"a": 1}
    finally:
        store.backend._fs.clear_instance_cache()
