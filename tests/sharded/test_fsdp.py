"""FSDPStrategy on CPU ranks. `make test-sharded` runs the whole matrix."""

import json
from functools import partial

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import FSDPPrecision
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

from lightning_preempt import PreemptCheckpoint, load_checkpoint
from tests.session.test_shutdown import terminate
from tests.sharded.scripts import (
    Block,
    Sharded,
    assert_exact,
    assert_stored_whole,
    fsdp,
    script,
    whole_parameters,
)
from tests.support import marks
from tests.support.damage import flip, folders, note_reads
from tests.support.internals import plan, save_now
from tests.support.processes import Launch, note
from tests.support.sharded import Fsdp
from tests.support.sweep import assert_continues, assert_exact_everywhere
from tests.support.training import JOB, At, digest, kill_at, loader


class WrapsByHand(Sharded):
    def configure_model(self):
        if hasattr(self.trainer.strategy, "kwargs"):
            wrap = torch.distributed.fsdp.wrap.wrap
            self.backbone, self.head = wrap(self.backbone), wrap(self.head)


class Manual(WrapsByHand):
    """Its gradients wait over three batches."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.manual_backward(self.loss(batch))
        if self.steps % 3 == 2:
            self.optimizers().step()
            self.optimizers().zero_grad()


class SavesLess(Sharded):
    """As a fine-tune does, it keeps only what it trains, and that in half precision."""

    def __init__(self):
        super().__init__(frozen=True)
        self.strict_loading = False

    def on_save_checkpoint(self, checkpoint):
        weights = checkpoint["state_dict"].items()
        checkpoint["state_dict"] = {name: each.half() for name, each in weights if name.startswith("head")}
        checkpoint["state_dict"].update({name: each for name, each in weights if name.startswith("backbone.1")})


class RunsAtTheStart(Sharded):
    def on_train_epoch_start(self):
        with torch.no_grad():
            self.trainer.strategy.validation_step(torch.ones(4, 5), 0)
        for each in self.trainer.model.parameters():
            each.data.mul_(0.99)

    def validation_step(self, batch, batch_idx):
        self.loss(batch)


class Factored(torch.optim.SGD):
    """Its state is neither one number nor one for each weight."""

    def step(self, closure):
        loss = closure()
        for parameter in (each for group in self.param_groups for each in group["params"] if each.grad is not None):
            history = self.state[parameter].setdefault("history", torch.ones(2, 2))
            history.add_(parameter.grad.norm())
            parameter.data.sub_(parameter.grad / history.sum())
        return loss


def scaler():
    plugin = FSDPPrecision("16-mixed")
    plugin.scaler = ShardedGradScaler("cpu", 2.0**8, growth_interval=3)
    return Fsdp(auto_wrap_policy={Block}, precision_plugin=plugin)


def hybrid(kind, **options):
    return script(fsdp(sharding_strategy=kind, mesh=(2, 2), **options), ranks=4)


QUICK = {
    "full shard, mixed precision, checkpointed, frozen": script(
        fsdp(activation_checkpointing_policy={Block}), partial(Sharded, frozen=True), precision="bf16-mixed"
    ),
    "flat parameters on three ranks": script(fsdp(use_orig_params=False, sharding_strategy="SHARD_GRAD_OP"), ranks=3),
}
MATRIX = {
    **{
        f"{kind}, {'original' if original else 'flat'}": script(fsdp(sharding_strategy=kind, use_orig_params=original))
        for kind in ("FULL_SHARD", "SHARD_GRAD_OP", "NO_SHARD")
        for original in (True, False)
    },
    **{
        f"{kind}, {'original' if original else 'flat'}": hybrid(kind, use_orig_params=original)
        for kind in ("HYBRID_SHARD", "_HYBRID_SHARD_ZERO2")
        for original in (True, False)
    },
    "flat, mixed precision, checkpointed": script(
        fsdp(use_orig_params=False, activation_checkpointing_policy={Block}), precision="bf16-mixed"
    ),
    "bf16": script(fsdp(), precision="bf16-true"),
    "fp16 with a scaler": script(scaler),
    "one unit": script(Fsdp),
    "wrapped by hand": script(Fsdp, WrapsByHand),
    "fused": script(fsdp(), partial(Sharded, optimizer=partial(torch.optim.AdamW, fused=True))),
    "momentum": script(fsdp(), partial(Sharded, optimizer=partial(torch.optim.SGD, momentum=0.9))),
    "state of another shape": script(fsdp(), partial(Sharded, optimizer=Factored)),
    "hook that runs the model": script(fsdp(), RunsAtTheStart),
}


@pytest.mark.parametrize("name", [*QUICK, *(pytest.param(name, marks=marks.sharded) for name in MATRIX)])
def test_resume_is_exact_and_the_weights_are_stored_whole(name, tmp_path):
    reference = assert_exact({**QUICK, **MATRIX}[name], tmp_path, (3, 2), (7, 6))
    assert_stored_whole(tmp_path, reference)


@marks.sharded
@pytest.mark.parametrize("original", [True, False])
def test_from_every_boundary_with_a_validation_within_accumulation(tmp_path, original):
    job = script(fsdp(use_orig_params=original), accumulate_grad_batches=2, val_check_interval=3)
    assert_exact_everywhere(job, tmp_path)


@marks.sharded
@pytest.mark.parametrize("original", [True, False])
def test_gradients_that_wait_under_manual_optimisation(tmp_path, original):
    job, save = script(lambda: Fsdp(use_orig_params=original), Manual), {"train_time_interval": 1e-9}
    stop = At(1, terminate, "on_train_batch_start", rank=None)
    job.launch(tmp_path, stop, **save).ends_with(143)
    assert_continues(job.launch(tmp_path).ok(), job.launch().ok(), 1, 2)


@marks.sharded
def test_save_hook_that_drops_and_casts_weights(tmp_path):
    assert_exact(script(fsdp(), SavesLess), tmp_path, (3, 2))


@marks.sharded
def test_straight_to_a_bucket(open_place):
    place = open_place("s3")
    assert_exact(script(fsdp()), place.url, (3, 2), storage_options=place.options)


def test_sigterm_and_damage(tmp_path):
    job = script(fsdp())
    job.launch(tmp_path, At(5, terminate, rank=None), every_n_train_steps=3).ends_with(143)
    flip(next(folders(tmp_path)[0].glob("rank1-part*")))
    run = job.launch(tmp_path).ok()
    assert (run["start"], run.output.count("Checkpoint at step 5 is damaged")) == (3, 1)
    assert_continues(run, job.launch().ok(), 3, 2)


def stored_state(dirpath):
    saved = load_checkpoint(dirpath / JOB)
    optimizer = saved["optimizer_states"][0]
    states = [optimizer["state"][key] for group in optimizer["param_groups"] for key in group["params"]]
    parameters = dict(Sharded(31).named_parameters())
    return [digest([saved["state_dict"][name] for name in parameters]), digest(states)]


def sized(kind, ranks):
    """With one group of parameters, whatever the strategy makes of them."""

    class OneGroup(Sharded):
        def configure_optimizers(self):
            return torch.optim.Adam(self.trainer.model.parameters(), lr=0.02)

    return script(kind, lambda: OneGroup(31), ranks, 96)


def assert_carries_over(before, after, dirpath):
    """The second job saves before its first step, and so stores what it has loaded."""
    before.launch(dirpath, kill_at(3)).killed()
    expected = stored_state(dirpath)

    def save_at_once(trainer):
        save_now(trainer)
        note("whole", {name: digest(each) for name, each in whole_parameters(trainer).items()})

    stop = At(
        2, lambda trainer: (save_at_once(trainer), trainer.strategy.barrier(), exit(0)), "on_train_batch_start", None
    )
    run = after.launch(dirpath, stop, before=note_reads).ok()
    assert run["start"] == 2
    assert "attempt2" in folders(dirpath)[0].name
    assert stored_state(dirpath) == expected
    assert_stored_whole(dirpath, run, model=lambda: Sharded(31))
    after.launch(dirpath).ok()
    return run


FLAT, DDP = fsdp(use_orig_params=False), lambda: "ddp"


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ((fsdp(), 2), (fsdp(), 3)),
        pytest.param((fsdp(), 4), (fsdp(), 1), marks=marks.sharded),
        pytest.param((FLAT, 3), (FLAT, 2), marks=marks.sharded),
        pytest.param((FLAT, 2), (fsdp(), 4), marks=marks.sharded),
        pytest.param((DDP, 2), (FLAT, 3), marks=marks.sharded),
        pytest.param((fsdp(), 2), (DDP, 1), marks=marks.sharded),
    ],
)
def test_another_number_of_ranks_gets_the_same_bits(tmp_path, before, after, monkeypatch):
    monkeypatch.setattr(plan, "SHARD_BYTES", 512)
    run = assert_carries_over(sized(*before), sized(*after), tmp_path)
    if after[1] == 3 and before[0] is not DDP:
        stored = {path.name for path in folders(tmp_path)[1].glob("*-part*")}
        read = {name for key, name in run.events(2) if key == "read"} & stored
        assert read
        assert all(name.startswith("rank1") for name in read)


@marks.sharded
def test_optimizer_that_cannot_be_cut_is_not_resized(tmp_path):
    model = partial(Sharded, optimizer=Factored)
    script(fsdp(), model).launch(tmp_path, kill_at(3)).killed()
    script(fsdp(), model, ranks=3).launch(tmp_path).refused("split over 2 ranks", "on 3")


@marks.sharded
def test_replicas_store_each_byte_once_and_all_take_part(tmp_path):
    hybrid("HYBRID_SHARD").launch(tmp_path, kill_at(3)).killed()
    manifest = json.loads((folders(tmp_path)[0] / "manifest.json").read_text())["manifest"]
    assert {name[:5] for name in manifest["files"] if "part" in name} == {f"rank{rank}" for rank in range(4)}
    pieces = manifest["shared"]["state_dict/backbone.1.cube"][3]
    assert sum(torch.Size(shape).numel() for *_, shape in pieces) == 3 * 5 * 7


@marks.sharded
@pytest.mark.parametrize("kind", ["full", "sharded"])
def test_model_checkpoint_works_beside_us_and_our_job_serves_for_evaluation(tmp_path, kind):
    job = script(fsdp(state_dict_type=kind), enable_checkpointing=True)
    best = [ModelCheckpoint(tmp_path / "best", monitor="val_loss")]
    job.launch(tmp_path, *best, kill_at(6)).killed()
    run = job.launch(tmp_path, *best).ok()
    assert run["start"] == 5

    def evaluate(path):
        trainer = job.make_trainer(PreemptCheckpoint(tmp_path, job_id=JOB), inference_mode=False)
        trainer.validate(Sharded(), loader(), ckpt_path=path)
        note("whole", {name: digest(each) for name, each in whole_parameters(trainer).items()})

    assert Launch(lambda: evaluate(tmp_path / JOB), 2).ok()["whole"] == run["whole"]
    (theirs,) = (tmp_path / "best").glob("*.ckpt")
    if kind == "full":
        Sharded.load_from_checkpoint(theirs)
    else:
        assert len(list(theirs.glob("*.distcp"))) == 2


def test_channels_last_is_refused(tmp_path):
    def model():
        module = Sharded()
        module.image = torch.nn.Conv2d(3, 3, 2).to(memory_format=torch.channels_last)
        return module

    script(fsdp(), model).launch(tmp_path).refused("channels_last", "Leave the weights contiguous")
