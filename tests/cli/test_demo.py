import json
import shutil

from click.testing import CliRunner

from lightning_preempt._cli import demo
from lightning_preempt._cli.main import main
from lightning_preempt._store.store import Store
from tests.support import marks
from tests.support.commands import ROOT, Command

DEMO = ["-m", "lightning_preempt._cli", "demo"]


@marks.launchers
def test_demo_from_a_built_wheel_touches_only_what_it_created(tmp_path):
    source, site, store = tmp_path / "source", tmp_path / "site", tmp_path / "store"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "*.egg-info", "build"))
    Command("-m", "build", "--wheel", "--no-isolation", cwd=source).ok()
    (wheel,) = (source / "dist").iterdir()
    Command("-m", "pip", "install", "--no-index", "--no-deps", "--target", site, wheel, cwd=tmp_path).ok()
    assert (site / "lightning_preempt/py.typed").exists()
    store.mkdir()
    (store / "mine").touch()
    run = Command(*DEMO, "--dirpath", store, cwd=site).ok()  # `-m` looks in the working folder first.
    assert "Identical: all 300 losses" in run.output
    assert "Checkpoint at step 200 is damaged" in run.output
    assert [path.name for path in store.iterdir()] == ["mine"]


@marks.launchers
def test_demo_with_two_ranks_on_azurite(tmp_path, open_place):
    place = open_place("azure")
    connection = {"AZURE_STORAGE_CONNECTION_STRING": place.options["connection_string"]}
    assert "Identical" in Command(*DEMO, "--dirpath", place.url, "--devices", 2, cwd=tmp_path, **connection).ok().output
    assert Store.open(*place).list() == {}


def test_demo_fails_where_the_runs_differ_or_one_started_over(monkeypatch):
    def run(first, last, weights="same"):
        return demo.Run(dict.fromkeys(range(first + 1, last + 1), 0.5), weights)

    for last, code in [(run(175, 300), 0), (run(175, 300, "other"), 1), (run(0, 300), 1)]:
        monkeypatch.setattr(demo, "run_all", lambda *_, last=last: (run(0, 300), [run(0, 90), run(75, 210), last]))
        assert CliRunner().invoke(main, ["demo"]).exit_code == code


def test_mistake_gets_a_message_and_no_traceback(tmp_path, start_server):
    assert "Pass the string s3://bucket" in Command(*DEMO, "--dirpath", "s3:/bucket", cwd=tmp_path).ends_with(2).output
    place = start_server("s3").place("runs", bucket="absent")
    run = Command(*DEMO, "--dirpath", place.url, cwd=tmp_path, FSSPEC_S3=json.dumps(place.options)).ends_with(3)
    assert run.output.startswith("Error: Cannot write to s3://absent/runs")
