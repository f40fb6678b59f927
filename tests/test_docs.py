"""The docs' examples run, and their links lead somewhere."""

import inspect
import os
import re
from contextlib import suppress
from types import SimpleNamespace

import fsspec
import lightning as L
import pytest
import torch
import yaml

import lightning_preempt
from tests.support.commands import ROOT
from tests.support.processes import Launch
from tests.support.sharded import Fsdp
from tests.support.training import Model, Samples, loader

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(language):
    for page in PAGES:
        for number, code in enumerate(re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)):
            yield pytest.param(code, id=f"{page.stem}-{number}")


def tuner(trial, param_space, run_config):
    """In place of Ray's, which `tests/clusters` runs."""
    ((name, values),) = param_space.items()
    return SimpleNamespace(fit=lambda: [trial({name: value}) for value in values])


STAND_INS = {
    "tune": SimpleNamespace(Tuner=tuner, grid_search=list, RunConfig=dict, FailureConfig=dict),
    "FSDPStrategy": Fsdp,  # Lightning's own refuses a CPU.
    "Block": torch.nn.Linear,
}


@pytest.mark.parametrize("code", blocks("python"))
def test_python_example(code, tmp_path, start_server, monkeypatch):
    program = compile(code, "example", "exec")
    if "s3://" in code:
        monkeypatch.setitem(fsspec.config.conf, "s3", start_server("s3").place("").options)
        with suppress(FileExistsError):
            fsspec.filesystem("s3").mkdir("my-bucket")

    def main():
        os.chdir(tmp_path)
        os.environ["LIGHTNING_PREEMPT_JOB_ID"] = tmp_path.name
        public = {name: getattr(lightning_preempt, name) for name in lightning_preempt.__all__}
        given = {"L": L, "torch": torch, "Model": Model, "model": Model(), "data": loader(), "dataset": Samples()}
        exec(program, {**given, **STAND_INS, **public})

    Launch(main).ok()


@pytest.mark.parametrize("code", blocks("yaml"))
def test_recipe_is_yaml_that_starts_the_script(code):
    assert "train.py" in str(yaml.safe_load(code))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for file, heading in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        if heading:
            assert f"# {heading.replace('-', ' ')}\n" in target.read_text().lower().replace("&", "").replace("?", "")


def test_every_argument_is_documented():
    usage = (ROOT / "docs/usage.md").read_text()
    for argument in inspect.signature(lightning_preempt.PreemptCheckpoint).parameters:
        assert f"| `{argument}` |" in usage
        assert f"{argument}: " in lightning_preempt.PreemptCheckpoint.__doc__


def test_architecture_page_names_files_and_functions_that_exist():
    page = (ROOT / "docs/architecture.md").read_text()
    for file in re.findall(r"`([\w/]+/\w+\.py)`", page):
        assert (ROOT / file).exists() or (ROOT / "lightning_preempt" / file).exists(), file
    steps = re.findall(r"^\| \d+ \| `(.+?)` \| (.+?) \|", page, re.MULTILINE)
    assert len(steps) > 15
    for file, functions in steps:
        for name in re.findall(r"(\w+)`", functions):
            assert re.search(rf"(def|class) {name}\b", (ROOT / "lightning_preempt" / file).read_text()), (file, name)
