import os
from pathlib import Path

import pytest

from lightning_preempt import ConfigurationError, PreemptCheckpoint
from lightning_preempt._store.urls import normalize
from tests.support.training import Script


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("az://c/runs/", "az://c/runs"),
        ("abfs://c//runs", "abfs://c/runs"),
        ("abfss://c@acct.dfs.core.windows.net/", "abfss://c@acct.dfs.core.windows.net"),
        ("S3://Bucket/Runs", "s3://Bucket/Runs"),
        (" gs://b/p\n", "gs://b/p"),
        ("gcs://b/./p", "gcs://b/p"),
        ("s3a://b", "s3a://b"),
        ("sftp://me@host:22/a@b", "sftp://me@host:22/a@b"),
        ("file:///mnt/a b", "/mnt/a b"),
        ("~/runs", os.path.expanduser("~/runs")),
        (Path("runs[1]/a#b?c"), os.path.abspath("runs[1]/a#b?c")),
    ],
)
def test_spelling_is_understood(typed, meant):
    assert normalize(typed) == meant


@pytest.mark.parametrize(
    ("typed", "hint"),
    [
        ("https://acct.blob.core.windows.net/c/p", "abfss://c@acct.dfs.core.windows.net/p"),
        ("az://acct.blob.core.windows.net/c", "abfss://c@acct.dfs.core.windows.net"),
        ("wasbs://c@acct.blob.core.windows.net/p", "abfss://c@acct.dfs.core.windows.net/p"),
        ("azure://c/p", "az://c/p"),
        ("https://b.s3.eu-west-1.amazonaws.com/p", "s3://b/p"),
        ("https://storage.googleapis.com/b/p", "gs://b/p"),
        (Path("gs://b/p"), "gs://b/p"),
        (Path("s3://b/p").absolute(), "s3://b/p"),
        ("s3:///p", "names no bucket"),
        ("s3://[my-bucket]/p", "names no bucket"),
        ("abfs://[container]@account.dfs.core.windows.net/p", "names no bucket"),
        ("s3://b/../p", "'..'"),
        ("simplecache::s3://b/p", "chained"),
        ("https://example.invalid/p", "web address"),
        ("", "not empty"),
        (None, "a folder or a URL"),
    ],
)
def test_misspelling_is_refused_with_the_right_one(typed, hint):
    with pytest.raises(ConfigurationError) as caught:
        normalize(typed)
    assert hint in str(caught.value)


@pytest.mark.parametrize(
    "typed", ["az://c/run?sig=hunter22", Path("az://c/run?sig=hunter22"), "sftp://me:hunter22@host/p"]
)
def test_secret_in_a_url_is_refused_and_not_repeated(typed):
    with pytest.raises(ConfigurationError, match="storage_options") as caught:
        normalize(typed)
    assert "hunter22" not in str(caught.value)


def test_what_people_really_type(tmp_path):
    assert normalize(" s3://bucket/runs\n") == "s3://bucket/runs"
    assert normalize(f" {tmp_path}/runs") == f"{tmp_path}/runs"
    assert normalize((tmp_path / "my runs é").as_uri()) == f"{tmp_path}/my runs é"
    with pytest.raises(ConfigurationError, match="Write s3://bucket/runs"):
        normalize("s3//bucket/runs")


@pytest.mark.parametrize("text", ["None", "null"])
def test_text_for_no_value_names_no_folder(tmp_path, monkeypatch, text):
    monkeypatch.chdir(tmp_path)
    for arguments in [{"dirpath": text}, {"dirpath": "runs", "sync_dirs": text}]:
        with pytest.raises(ConfigurationError, match=text):
            PreemptCheckpoint(**arguments)
    for argument in ("job_id", "name"):
        Script().launch(tmp_path, **{argument: text}).refused(f"is the text '{text}'", "write null")
