"""A signal loses no step, and ends every rank with the same status."""

import multiprocessing
import os
import signal
import threading
import time
from dataclasses import replace

import pytest
from lightning.pytorch.plugins.environments import SLURMEnvironment

from lightning_preempt._io import plan
from lightning_preempt._platforms import schedulers
from lightning_preempt._store.backends import Folder
from tests.support.internals import manager_of, set_limits
from tests.support.processes import kill_job, note
from tests.support.sweep import assert_continues
from tests.support.training import At, Model, Script, loader, steps
from tests.support.waiting import wait_until

RARELY = {"every_n_train_steps": 1000}


def terminate(trainer):
    os.kill(os.getpid(), signal.SIGTERM)


def terminate_group(trainer):
    os.killpg(0, signal.SIGTERM)


def assert_stops_and_continues(script, dirpath, step, *callbacks, code=143, **options):
    run = script.launch(dirpath, *callbacks, **{**RARELY, **options}).ends_with(code)
    assert "Traceback" not in run.output, run.output
    assert f"Step {step} is committed. Exiting with {code}" in run.output
    assert "result" not in run
    assert steps(dirpath)[0] == step
    assert_continues(script.launch(dirpath).ok(), script.launch().ok(), step, script.ranks)
    return run


@pytest.mark.core
@pytest.mark.parametrize(("ranks", "rank"), [(1, 0), (2, 0), (2, 1), (2, None), (3, 2)])
def test_sigterm_to_any_rank(tmp_path, ranks, rank, slow_steps):
    script = Script(train=lambda: loader(16 * ranks), ranks=ranks)
    assert_stops_and_continues(script, tmp_path, 5, At(5, terminate, rank=rank))


def test_quick_step_waits_for_no_rank_and_a_signal_is_acted_on_where_none_has_passed(tmp_path, monkeypatch):
    def lag(trainer):
        wait_until((tmp_path / "ahead").exists, 20)
        terminate(trainer)

    set_limits(monkeypatch, SLOW_STEP_SECONDS=1000)
    ahead = At(5, lambda _: (tmp_path / "ahead").touch(), "on_train_batch_start", rank=0)
    assert_stops_and_continues(Script(train=lambda: loader(32), ranks=2), tmp_path, 6, At(5, lag, rank=1), ahead)


@pytest.mark.parametrize("ranks", [1, 2])
def test_sigterm_to_the_whole_group_in_mid_accumulation(tmp_path, ranks):
    script = Script(
        train=lambda: loader(96 * ranks, noisy=True, num_workers=1),
        val=lambda: loader(8, num_workers=1, persistent_workers=True),
        trainer={"accumulate_grad_batches": 8, "max_epochs": 1},
        ranks=ranks,
    )
    assert_stops_and_continues(script, tmp_path, 2, At(1, terminate_group, "on_train_batch_start"))


@pytest.mark.parametrize(
    "hook", ["on_train_epoch_start", "on_train_epoch_end", "on_validation_start", "on_train_batch_end"]
)
@pytest.mark.parametrize("step", [4, 8])
def test_sigterm_around_an_epochs_end(tmp_path, hook, step):
    assert_stops_and_continues(Script(), tmp_path, step, At(step, terminate, hook), code=7, exit_code=7)


@pytest.mark.parametrize("hook", ["on_train_batch_end", "on_train_end", "on_fit_end"])
def test_sigterm_at_the_very_end_still_skips_the_code_after_fit(tmp_path, hook):
    run = Script().launch(tmp_path, At(12, terminate, hook), **RARELY).wait()
    assert run.codes[0] in (143, -signal.SIGTERM)
    assert "result" not in run
    assert steps(tmp_path) == [12]


@pytest.mark.parametrize("ranks", [1, 2])
def test_sigterm_before_the_first_step(tmp_path, ranks):
    run = Script(ranks=ranks).launch(tmp_path, At(0, terminate, "on_train_start")).ends_with(143)
    assert "batch 0.0" not in run
    assert steps(tmp_path) == []


@pytest.mark.parametrize("when", ["before fit", "in a hook"])
def test_users_handler_still_runs(tmp_path, when):
    def install(*_):
        def handler(number, frame):
            note("handled")
            if callable(earlier):
                earlier(number, frame)

        earlier = signal.signal(signal.SIGTERM, handler)

    extra = {"before": install} if when == "before fit" else {}
    callbacks = [At(5, terminate), *[At(0, install, "on_train_start")] * (not extra)]
    assert assert_stops_and_continues(Script(), tmp_path, 5, *callbacks, **extra).events().count(("handled", True)) == 1


def test_process_forked_by_the_user_dies_of_sigterm_alone(tmp_path):
    def use_helper(trainer):
        with multiprocessing.get_context("fork").Pool(1) as pool:
            pool.apply(int)

    assert Script().launch(tmp_path, At(2, use_helper)).ok()["result"][0] == 12


def hang(trainer):
    threading.Event().wait()


@pytest.mark.core
@pytest.mark.parametrize(("ranks", "signalled"), [(1, 0), (2, 0), (2, 1)])
def test_sigterm_in_an_endless_validation_batch(tmp_path, ranks, signalled):
    """Rank 1 has finished its batches by then, and is blocked in a collective."""
    script = Script(train=lambda: loader(16 * ranks), ranks=ranks)
    warn = At(4, lambda t: threading.Timer(0.3, terminate, [t]).start(), "on_validation_start", rank=signalled)
    run = assert_stops_and_continues(script, tmp_path, 4, warn, At(4, hang, "on_validation_batch_end"))
    assert "validation 3" not in run


class SlowValidation(Model):
    def validation_step(self, batch, batch_idx):
        if os.environ.get("SLOW") and not self.trainer.sanity_checking:
            time.sleep(0.05)
        self.log("val_loss", self.loss(batch), batch_size=4)


def test_sigterm_with_unequal_validation_batches_runs_lightnings_teardown(tmp_path):
    script = Script(
        SlowValidation,
        val=lambda: loader(8 if os.environ["LOCAL_RANK"] == "1" else 800, shuffle=False),
        trainer={"use_distributed_sampler": False, "max_epochs": 1},
        ranks=2,
    )
    warn = At(4, terminate, "on_validation_end", rank=1)
    farewell = At(0, lambda _: (time.sleep(0.3), note("farewell")), "on_exception")  # A slow hook is not cut short.
    run = assert_stops_and_continues(script, tmp_path, 4, warn, farewell, before=lambda: os.environ.update(SLOW="1"))
    assert "farewell" in run
    assert "validation 3" not in run


@pytest.mark.parametrize("ranks", [1, 2])
def test_long_validation_gets_a_checkpoint_while_it_runs(tmp_path, ranks, monkeypatch):
    set_limits(monkeypatch, LONG_VALIDATION_SECONDS=0.1)
    script = Script(train=lambda: loader(16 * ranks), ranks=ranks)
    die = At(4, lambda _: (wait_until(lambda: steps(tmp_path)), kill_job()), "on_validation_batch_end")
    script.launch(tmp_path, die, **RARELY).killed()
    assert_continues(script.launch(tmp_path).ok(), script.launch().ok(), 4, ranks)


@pytest.mark.parametrize(("held", "committed"), [("safetensors", [5]), ("manifest.json", [5, 3])])
def test_upload_in_flight_gives_way_unless_it_is_nearly_done(tmp_path, held, committed, monkeypatch):
    monkeypatch.setattr(plan, "SHARD_BYTES", 16)
    released, reached, write = threading.Event(), threading.Event(), Folder._write

    def gated(self, path, chunks):
        if path.endswith(held):
            reached.set()
            released.wait()
        write(self, path, chunks)

    def warn(trainer):
        reached.wait()
        manager = manager_of(trainer)
        wait, manager.wait = manager.wait, lambda *arguments: (released.set(), wait(*arguments))[1]
        terminate(trainer)

    monkeypatch.setattr(Folder, "_write", gated)
    Script(val=None).launch(tmp_path, At(5, warn), every_n_train_steps=3).ends_with(143)
    assert steps(tmp_path) == committed


def test_saves_slower_than_the_notice_are_warned_of_once(tmp_path, monkeypatch):
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "unused")
    assert "of notice" not in Script().launch(tmp_path, job_id="quick").ok().output
    monkeypatch.setattr(schedulers, "_GRACE", [("KUBERNETES_SERVICE_HOST", "Kubernetes", 0.0)])
    assert Script().launch(tmp_path).ok().output.count("Kubernetes gives 0.0 s of notice") == 1


@pytest.fixture
def requeues(tmp_path, monkeypatch):
    """A stand-in for scontrol. `make test-clusters` uses the real one."""
    program, calls = tmp_path / "bin/scontrol", tmp_path / "calls"
    program.parent.mkdir()
    program.write_text(f'#!/bin/sh\nif [ $1 = show ]; then echo "$SHOWN"; else echo "$@" >> {calls}; fi\n')
    program.chmod(0o755)
    calls.touch()
    monkeypatch.setenv("PATH", f"{program.parent}:{os.environ['PATH']}")
    for setting in [
        "SLURM_JOB_ID=9",
        "SLURM_ARRAY_JOB_ID=7",
        "SLURM_ARRAY_TASK_ID=2",
        "SLURM_NTASKS=1",
        "SLURM_PROCID=0",
    ]:
        monkeypatch.setenv(*setting.split("="))
    return lambda: calls.read_text().splitlines()


def under_slurm(**settings):
    return replace(Script(), trainer=lambda: {"plugins": [SLURMEnvironment(**settings)]})


def send(*numbers):
    return At(5, lambda _: [os.kill(os.getpid(), number) for number in numbers])


@pytest.mark.core
@pytest.mark.parametrize("number", [signal.SIGUSR1, signal.SIGHUP])
def test_slurms_warning_saves_and_requeues_once(tmp_path, requeues, number):
    assert_stops_and_continues(under_slurm(requeue_signal=number), tmp_path, 5, send(number, number))
    assert requeues() == ["requeue 7_2"]


@pytest.mark.parametrize("numbers", [[signal.SIGTERM], [signal.SIGUSR1, signal.SIGTERM]])
def test_scancel_does_not_requeue(tmp_path, requeues, numbers):
    assert_stops_and_continues(under_slurm(), tmp_path, 5, send(*numbers))
    assert requeues() == []


@pytest.mark.parametrize(
    ("shown", "is_requeued"),
    [
        ("PreemptTime=2026-01-01T10:00:00 Requeue=1 PreemptMode=REQUEUE", True),
        ("PreemptTime=2026-01-01T10:00:00 Requeue=0 PreemptMode=REQUEUE", False),
        ("PreemptTime=2026-01-01T10:00:00 Requeue=1 PreemptMode=CANCEL", False),
        ("PreemptTime=None Requeue=1 PreemptMode=REQUEUE", False),
    ],
)
def test_sigterm_within_a_preemptions_grace_time_requeues(requeues, monkeypatch, shown, is_requeued):
    monkeypatch.setenv("SHOWN", f"JobState=RUNNING Partition=spot {shown}")
    assert schedulers.is_preempted_by_slurm() is is_requeued


def test_slurms_warning_is_heard_where_lightning_sees_no_slurm(tmp_path, requeues, monkeypatch):
    monkeypatch.delenv("SLURM_NTASKS")
    assert_stops_and_continues(Script(), tmp_path, 5, send(signal.SIGUSR1))
    assert requeues() == ["requeue 7_2"]


def test_lsfs_warning_of_the_run_limit_saves(tmp_path, monkeypatch):
    monkeypatch.setenv("LSB_JOBID", "5")
    assert_stops_and_continues(Script(), tmp_path, 5, send(signal.SIGUSR2))


@pytest.mark.parametrize(
    ("variables", "grace", "effective", "words"),
    [
        ("TORCHELASTIC_RUN_ID=a", 120, 30, "TORCH_ELASTIC_SHUTDOWN_TIMEOUT=120"),
        ("TORCHELASTIC_RUN_ID=a TORCH_ELASTIC_SHUTDOWN_TIMEOUT=120", 120, 120, None),
        ("TORCHELASTIC_RUN_ID=a", None, None, None),
        ("OMPI_COMM_WORLD_SIZE=2", None, None, "OMPI_MCA_odls_base_sigkill_timeout=30"),
        ("OMPI_COMM_WORLD_SIZE=2 OMPI_MCA_odls_base_sigkill_timeout=60", 90, 60, "Open MPI kills its ranks 60 s"),
        ("SM_USER_ENTRY_POINT=train.py", None, None, "passes no signal on"),
    ],
)
def test_launcher_that_cuts_the_last_save_short_is_planned_with(monkeypatch, variables, grace, effective, words):
    for setting in variables.split():
        monkeypatch.setenv(*setting.split("="))
    assert schedulers.effective_grace(grace) == effective
    obstacle = schedulers.obstacle_to_last_save(grace)
    assert words in obstacle if words else obstacle is None


def test_signal_that_has_an_owner_is_left_to_it(tmp_path, requeues):
    def like_submitit():
        signal.signal(signal.SIGUSR1, lambda *_: note("theirs"))

    assert "theirs" in under_slurm().launch(tmp_path, send(signal.SIGUSR1), before=like_submitit).ok()
    under_slurm(auto_requeue=False).launch(tmp_path, send(signal.SIGUSR1), job_id="b").ends_with(-signal.SIGUSR1)
    assert requeues() == []
