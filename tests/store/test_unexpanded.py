"""Paths that were meant for a shell."""

import os

import pytest
from click.testing import CliRunner

from lightning_preempt import ConfigurationError, PreemptCheckpoint, list_checkpoints
from lightning_preempt._cli.main import main
from lightning_preempt._store.store import Store
from tests.support.attempts import open_job

TYPED = [
    ("$SCRATCH/runs", "a variable", "$SCRATCH"),
    ("data/${USER}/runs", "a variable", "${USER}"),
    ("runs/$(whoami)", "a variable", "$(whoami)"),
    ("${{outputs.checkpoints}}", "a variable", "${{outputs.checkpoints}}"),
    ("%TEMP%/runs", "a variable", "%TEMP%"),
    ("runs/{seed}", "a variable", "{seed}"),
    ("out-*", "a glob pattern", "*"),
    ("logs/version_?/samples", "a glob pattern", "?"),
    ("out-[0-9]", "a glob pattern", "[0-9]"),
    ("{logs,samples}", "a glob pattern", "{logs,samples}"),
    ('"my runs"', "a quotation mark", '"'),
    ("'my runs'", "a quotation mark", "'"),
    ("data/'my runs'/a", "a quotation mark", "'"),
    ("~nobody-of-that-name/runs", "the home of an unknown user", "~nobody-of-that-name"),
]


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    (tmp_path / "[cwd]*").mkdir()
    monkeypatch.chdir(tmp_path / "[cwd]*")
    monkeypatch.setenv("SCRATCH", str(tmp_path))


@pytest.mark.parametrize(("typed", "kind", "part"), TYPED)
@pytest.mark.parametrize("argument", ["dirpath", "sync_dirs"])
def test_path_is_refused_unless_that_very_folder_exists(typed, kind, part, argument):
    arguments = {"dirpath": "runs", argument: typed}
    with pytest.raises(ConfigurationError) as caught:
        PreemptCheckpoint(**arguments)
    assert str(caught.value).startswith(f"{argument} has {kind} in it ({part})")
    assert os.listdir() == []
    os.makedirs(typed)
    settings = PreemptCheckpoint(**arguments)._settings
    assert os.path.abspath(typed) in (settings.dirpath, *settings.sync_dirs.values())


@pytest.mark.parametrize(
    "typed", ["bob's runs", "students'/runs", "5$", "100%/a%20b", "caf%C3%A9", "layers=[8, 16]", "~/runs", "a~b"]
)
def test_ordinary_name_is_taken(typed):
    assert PreemptCheckpoint(typed, sync_dirs=typed)._settings.dirpath == os.path.abspath(os.path.expanduser(typed))


def test_only_the_odd_part_must_exist():
    os.mkdir("[2024]")
    assert PreemptCheckpoint("[2024]/new/runs").job_url.rpartition("/")[0].endswith("[2024]/new/runs")
    with pytest.raises(ConfigurationError, match=r"\$USER"):
        PreemptCheckpoint("[2024]/$USER")


def test_quoted_url_does_not_become_a_folder_or_show_its_secret():
    with pytest.raises(ConfigurationError, match="quotation mark") as caught:
        PreemptCheckpoint("'s3://me:hunter2@bucket/runs'")
    assert "hunter2" not in str(caught.value)


def test_bucket_is_asked_at_setup(open_place):
    url, options = open_place("s3")
    with pytest.raises(ConfigurationError, match=r"dirpath has a variable in it \(\$USER\)"):
        open_job(f"{url}/$USER/runs", storage_options=options)
    assert Store.open(url, options).list() == {}
    Store.open(url, options).put("$USER/anything", b"1")
    assert open_job(f"{url}/$USER/runs", storage_options=options).load_latest() is None


def test_functions_and_commands_refuse_too():
    with pytest.raises(ConfigurationError, match="job_url has a variable"):
        list_checkpoints("$SCRATCH/job")
    for arguments in (["prune", "runs/*", "--keep=1"], ["export", ".", "$OUT/a.ckpt"], ["demo", "--dirpath=$A"]):
        result = CliRunner().invoke(main, arguments)
        assert (result.exit_code, "nothing is expanded" in result.output) == (2, True)
