"""The example configs and the rehearsal, with each strategy's twin for the CPU in its place."""

import os
import sys

import pytest

from tests.cli.test_rehearse import rehearsed
from tests.sharded.scripts import fsdp, script, zero
from tests.support import marks, sharded, train
from tests.support.commands import ROOT, reported
from tests.support.processes import Launch


@marks.sharded
@pytest.mark.parametrize(
    ("name", "theirs", "ours"), [("fsdp", "FSDP", "Fsdp"), ("deepspeed", "DeepSpeed", "DeepSpeed")]
)
def test_same_command_resumes(tmp_path, name, theirs, ours):
    config = (ROOT / f"configs/{name}.yaml").read_text()
    (tmp_path / "example.yaml").write_text(
        config.replace(f"lightning.pytorch.strategies.{theirs}Strategy", f"{sharded.__name__}.{ours}")
    )

    def main():
        os.chdir(tmp_path)
        os.environ["FATE"] = "term"
        sys.argv = ["train.py", "fit", "--trainer.devices=2", "--trainer.max_epochs=3", "--config=example.yaml"]
        train.main()

    Launch(main, 2).ends_with(143)
    assert reported(Launch(main, 2).ok().output, "start") == [6]


@pytest.mark.parametrize(
    "strategy", [pytest.param(fsdp(use_orig_params=False), marks=marks.sharded), zero(3)], ids=["fsdp", "deepspeed"]
)
def test_rehearsal(strategy):
    sharded.import_deepspeed()
    result = rehearsed(script(strategy, accumulate_grad_batches=2, val_check_interval=3), steps=4)
    assert (result.verdict, result.notes) == ("exact", [])
