"""DeepSpeedStrategy on CPU ranks. `make test-sharded` runs the whole matrix."""

import subprocess
import sys
from functools import partial

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_preempt import ConfigurationError, PreemptCheckpoint
from tests.session.test_shutdown import terminate
from tests.sharded.scripts import Sharded, assert_exact, assert_stored_whole, fsdp, script, whole_parameters, zero
from tests.sharded.test_fsdp import assert_carries_over, sized
from tests.support import marks
from tests.support.damage import flip, folders
from tests.support.processes import Launch, note
from tests.support.sharded import DeepSpeed, import_deepspeed
from tests.support.sweep import assert_continues, assert_exact_everywhere
from tests.support.training import JOB, At, digest, kill_at, loader, steps

FROZEN = partial(Sharded, frozen=True)
SCALER = {"initial_scale_power": 17, "loss_scale_window": 2, "hysteresis": 2}
IN_CONFIG = {
    "optimizer": {"type": "AdamW", "params": {"lr": 0.01, "torch_adam": True}},
    "scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": 6, "warmup_max_lr": 0.02}},
}


class WithScalar(Sharded):
    def __init__(self):
        super().__init__()
        self.temperature = torch.nn.Parameter(torch.tensor(1.0))

    def loss(self, batch):
        return super().loss(batch) * self.temperature


class BuiltInShards(Sharded):
    def configure_model(self):
        if self.trainer.strategy.model is self:
            self.head = torch.nn.Sequential(torch.nn.Dropout(0.3), torch.nn.Linear(7, 1))


@pytest.fixture(autouse=True, scope="module")
def imported():
    """Once, and not in every rank of every launch."""
    import_deepspeed()


QUICK = {
    "stage 2, fp16": script(zero(2, **SCALER), precision="16-mixed"),
    "stage 3, bf16, frozen": script(zero(3), FROZEN, precision="bf16-mixed"),
}
MATRIX = {
    **{f"stage {stage}": script(zero(stage)) for stage in (1, 2, 3)},
    **{
        f"stage {stage}, bf16 on three ranks": script(zero(stage), ranks=3, precision="bf16-mixed")
        for stage in (1, 2, 3)
    },
    **{f"stage {stage}, fp16 scaler": script(zero(stage, **SCALER), precision="16-mixed") for stage in (1, 3)},
    **{
        f"stage {stage}, offload": script(zero(stage, offload_optimizer=True), precision="bf16-mixed")
        for stage in (1, 2, 3)
    },
    **{f"stage {stage}, optimizer in the config": script(zero(stage, IN_CONFIG)) for stage in (2, 3)},
    **{f"stage {stage}, scalar parameter": script(zero(stage), WithScalar) for stage in (2, 3)},
    "stage 1, frozen, clipped": script(zero(1), FROZEN, gradient_clip_val=0.1),
    "stage 2, round robin": script(zero(2, {"zero_optimization": {"round_robin_gradients": True}})),
    "stage 3, parameters offloaded": script(zero(3, offload_optimizer=True, offload_parameters=True)),
    "stage 3, small sub-groups": script(zero(3, sub_group_size=20)),
    "stage 3, built in shards": script(zero(3), BuiltInShards),
}


@pytest.mark.parametrize("name", [*QUICK, *(pytest.param(name, marks=marks.sharded) for name in MATRIX)])
def test_resume_is_exact_and_the_weights_are_stored_whole(name, tmp_path):
    reference = assert_exact({**QUICK, **MATRIX}[name], tmp_path, (3, 2), (7, 6))
    dtype = (
        torch.bfloat16
        if "bf16" in name or name.endswith("offload")
        else torch.float16
        if "fp16" in name
        else torch.float32
    )
    assert_stored_whole(tmp_path, reference, dtype, WithScalar if "scalar" in name else Sharded)


@marks.sharded
@pytest.mark.parametrize("stage", [1, 2, 3])
def test_from_every_boundary_with_a_validation_within_accumulation(tmp_path, stage):
    assert_exact_everywhere(script(zero(stage), accumulate_grad_batches=2, val_check_interval=3), tmp_path)


@marks.sharded
def test_window_that_runs_over_an_epochs_end_is_waited_for(tmp_path):
    job = script(zero(2), accumulate_grad_batches=3, max_epochs=3)
    job.launch(tmp_path, At(2, terminate, rank=None), every_n_train_steps=1000).ends_with(143)
    run = job.launch(tmp_path).ok()
    assert next(key for key, _ in run.events() if key.startswith("batch")) == "batch 2.1"  # Step 2 is batch 1.2.
    assert_continues(run, job.launch().ok(), 2, 2)


@marks.sharded
@pytest.mark.parametrize("stage", [1, 3])
def test_sigterm_and_damage(tmp_path, stage):
    job = script(zero(stage))
    job.launch(tmp_path, At(5, terminate, rank=None), every_n_train_steps=3).ends_with(143)
    assert steps(tmp_path) == [5, 3]
    flip(next(folders(tmp_path)[0].glob("rank1-part*")))
    run = job.launch(tmp_path).ok()
    assert (run["start"], run.output.count("Checkpoint at step 5 is damaged")) == (3, 1)
    assert_continues(run, job.launch().ok(), 3, 2)


@marks.sharded
@pytest.mark.parametrize(
    ("before", "after"),
    [
        ((zero(1), 2), (zero(1), 3)),
        ((zero(3), 3), (zero(3), 2)),
        ((zero(2), 2), (zero(3), 4)),
        ((zero(3), 2), (fsdp(), 3)),
    ],
)
def test_another_number_of_ranks_gets_the_same_bits(tmp_path, before, after):
    assert_carries_over(sized(*before), sized(*after), tmp_path)


@marks.sharded
@pytest.mark.parametrize("stage", [2, 3])
def test_model_checkpoint_export_and_evaluation(tmp_path, stage):
    job = script(zero(stage), enable_checkpointing=True)
    best = [ModelCheckpoint(tmp_path / "best", monitor="val_loss")]
    job.launch(tmp_path, *best, kill_at(6)).killed()
    run = job.launch(tmp_path, *best).ok()
    assert run["start"] == 5
    assert list((tmp_path / "best").glob("*.ckpt/checkpoint/*optim_states.pt"))

    without_deepspeed = (
        "import sys; sys.modules['deepspeed'] = None; from lightning_preempt._cli.main import main; main()"
    )
    subprocess.run([sys.executable, "-c", without_deepspeed, "export", tmp_path / JOB, tmp_path / "a.ckpt"], check=True)
    exported = Sharded.load_from_checkpoint(tmp_path / "a.ckpt").named_parameters(remove_duplicate=False)
    assert {name: digest(each) for name, each in exported} == run["whole"]

    def evaluate():
        trainer = job.make_trainer(PreemptCheckpoint(tmp_path, job_id=JOB), inference_mode=False)
        trainer.validate(Sharded(), loader(), ckpt_path=tmp_path / JOB)
        note("whole", {name: digest(each) for name, each in whole_parameters(trainer).items()})

    assert Launch(evaluate, 2).ok()["whole"] == run["whole"]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"stage": 0}, "zero_optimization.stage=0"),
        ({"zero_optimization": False}, "zero_optimization.stage=None"),
        (
            {"stage": 3, "offload_optimizer": True, "offload_optimizer_device": "nvme"},
            "offload_optimizer.device='nvme'",
        ),
        ({"stage": 3, "extra": {"zero_optimization": {"zero_hpz_partition_size": 8}}}, "zero_hpz_partition_size=8"),
        ({"extra": {"optimizer": {"type": "OneBitAdam"}}}, "optimizer.type='OneBitAdam'"),
    ],
)
def test_setting_that_we_cannot_save_is_refused_at_setup(tmp_path, options, words):
    trainer = L.Trainer(accelerator="cpu", strategy=DeepSpeed(**options), logger=False)
    with pytest.raises(ConfigurationError, match=words):
        PreemptCheckpoint(tmp_path).setup(trainer, Sharded(), "fit")


@marks.sharded
def test_optimizer_wrapper_that_we_do_not_know_is_refused(tmp_path):
    job = script(zero(1, {"data_types": {"grad_accum_dtype": "fp32"}}), precision="bf16-mixed")
    job.launch(tmp_path).refused("BF16_Optimizer", "grad_accum_dtype")
