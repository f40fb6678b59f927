import pickle
from datetime import timedelta

import numpy as np
import pytest

from lightning_preempt import ConfigurationError, PreemptCheckpoint, job_id
from lightning_preempt._durations import parse_duration
from tests.support.training import Script


@pytest.mark.parametrize(
    ("typed", "seconds"),
    [
        ("10m", 600),
        (" 1H 30Min ", 5400),
        ("1.5 hours", 5400),
        ("90", 90),
        (90, 90),
        ("01:30:00", 5400),
        ("1:00:00:30", 86430),
        (timedelta(minutes=2), 120),
    ],
)
def test_durations_as_people_type_them(typed, seconds):
    assert parse_duration(typed, "interval") == seconds


@pytest.mark.parametrize(
    "wrong",
    [
        *({"train_time_interval": value} for value in ("soon", "", "-5m", "10:30", "1,5h", "5 months", 0, True)),
        {"train_time_interval": "1m", "every_n_train_steps": 5},
        {"every_n_train_steps": 0},
        {"every_n_train_steps": 2.5},
        {"keep_last": 0},
        {"keep_last": True},
        {"on_corrupt": "ignore"},
        {"auto_resume": "false"},
        {"max_rollback_steps": -1},
        {"max_outage": "never"},
        {"exit_code": 256},
        {"notices": "ibm"},
        {"job_id": " "},
        {"name": ["a"]},
        {"storage_options": "key=1"},
        {"exclude_state": True},
        {"exclude_state": ["*.cache", ""]},
    ],
    ids=str,
)
def test_wrong_argument_fails_at_construction(wrong, tmp_path):
    with pytest.raises(ConfigurationError, match=next(iter(wrong))):
        PreemptCheckpoint(tmp_path, **wrong)


def test_job_url_is_readable_before_fit_and_survives_pickling(tmp_path):
    callback = PreemptCheckpoint(
        "s3://bucket/runs/", job_id=8841, name=0, every_n_train_steps=1e3, keep_last=np.int64(2)
    )
    assert pickle.loads(pickle.dumps(callback)).job_url == "s3://bucket/runs/8841/0"
    assert PreemptCheckpoint(tmp_path / "new").job_url == f"{tmp_path}/new/{job_id()}"
    assert not (tmp_path / "new").exists()


def test_url_needs_a_job_id():
    with pytest.raises(ConfigurationError, match="LIGHTNING_PREEMPT_JOB_ID"):
        PreemptCheckpoint("s3://bucket/runs")


def test_two_callbacks_are_refused(tmp_path):
    Script().launch(tmp_path, PreemptCheckpoint(tmp_path)).wait().refused()


def test_users_text_stays_text(tmp_path):
    (tmp_path / "a [b] %s").mkdir()  # Otherwise it is refused as a glob.
    run = Script().launch(tmp_path / "a [b] %s", job_id="../x\n\x1b[2J", name="a/b").ok()
    assert "job ../x\\n\\x1b[2J, name a/b" in run.output
    assert [path.name for path in tmp_path.iterdir()] == ["a [b] %s"]
