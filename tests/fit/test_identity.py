"""One training never continues from another's checkpoint, or counts as finished because another did."""

from pathlib import Path

import pytest

from tests.support.damage import contents
from tests.support.processes import Launch
from tests.support.training import Model, Script, kill_at, steps


def script(**hyperparameters):
    def model():
        made = Model()
        made.save_hyperparameters(
            {"lr": 1, "data_dir": "a", "where": Path("/a"), "from": "s3://a/b", **hyperparameters}
        )
        return made

    return Script(model)


def test_different_model_is_refused_and_disturbs_nothing(tmp_path):
    Script().launch(tmp_path, kill_at(3)).killed()
    before = contents(tmp_path)
    Script(lambda: Model(9)).launch(tmp_path).refused("job job", "backbone.0.weight was [8, 4] and is [9, 4]", "name=")
    assert contents(tmp_path) == before
    assert Script(lambda: Model(9)).launch(tmp_path, name="wider").ok()["start"] == 0


def test_finished_job_with_other_hyperparameters_is_refused(tmp_path):
    script().launch(tmp_path).ok()
    script(lr=2).launch(tmp_path).refused("job job has finished", "lr was 1 and is 2", "name=")


def test_paths_may_change(tmp_path):
    script().launch(tmp_path).ok()
    moved = script(data_dir="b", where=Path("/b"), **{"from": "/mnt/b"})
    assert "start" not in moved.launch(tmp_path).ok()


def test_changed_hyperparameters_in_mid_run_are_shown_but_secrets_are_not(tmp_path):
    script(api_key="first secret").launch(tmp_path, kill_at(3)).killed()
    run = script(lr=2, api_key="second secret", extra={"depth": [3]}).launch(tmp_path).ok()
    assert run["start"] == 2
    assert "differ from the checkpoint's: lr was 1 and is 2; extra.depth[0] was absent and is 3." in run.output


@pytest.mark.parametrize("named", [False, True])
def test_folds_in_one_process(tmp_path, named):
    run = Launch(lambda: [Script().main(tmp_path, name=f"fold{fold}" if named else None) for fold in range(2)])
    if named:
        run.ok()
        assert steps(tmp_path, "job/fold0") == steps(tmp_path, "job/fold1") == [12, 11, 10]
    else:
        assert "another model object in this process" in run.ends_with(1).output


def test_folds_whose_ranks_are_forked_anew_for_each(tmp_path):
    forked = Script(trainer={"devices": 2, "strategy": "ddp_fork"})
    run = Launch(lambda: [forked.main(tmp_path) for _ in range(2)]).ends_with(1)
    assert "in an earlier fit of this process" in run.output
    assert "start" not in forked.launch(tmp_path).ok()
