"""Ranks that die, or that are not in step, hold up no other."""

import os
import signal

import pytest
from lightning.pytorch.strategies import DDPStrategy

from tests.support.internals import Folder, settle
from tests.support.sweep import assert_continues
from tests.support.training import At, Model, Script, kill_at, loader, steps

pytestmark = pytest.mark.core


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.parametrize(("dying", "step"), [(1, 3), (0, 6), (1, 6)], ids=["in mid-run", "rank 0", "in the last save"])
def test_rank_that_dies_in_a_save_ends_the_other(tmp_path, dying, step):
    def die_at_next_shard(trainer):
        settle(trainer)
        write = Folder._write
        Folder._write = lambda self, path, chunks: (die if path.endswith(".safetensors") else write)(self, path, chunks)

    script = Script(val=None, ranks=2)
    run = script.launch(tmp_path, At(step, die_at_next_shard, rank=dying), every_n_train_steps=3).wait(40)
    assert run.codes[dying] == -signal.SIGKILL
    assert run.codes[1 - dying] not in (0, -signal.SIGKILL), run.output
    assert steps(tmp_path) == [3] * (step > 3)


class Alone(Model):
    """Has no collective but the gradients'."""

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch), batch_size=4)


def uneven(accumulation=1):
    def settings():
        return {
            "strategy": DDPStrategy(broadcast_buffers=False),
            "use_distributed_sampler": False,
            "max_epochs": -1,
            "max_steps": 9,
            "accumulate_grad_batches": accumulation,
        }

    return Script(Alone, lambda: loader(12 + 8 * int(os.environ["LOCAL_RANK"])), trainer=settings, ranks=2)


def without_lightnings_collective():
    """From 2.5.2 Lightning has one for each batch, and so needs equal windows."""
    from lightning.pytorch.loops import _TrainingEpochLoop

    _TrainingEpochLoop._broadcast_sigterm_tensor = lambda self: None


@pytest.mark.parametrize("accumulation", [1, 4])
def test_ranks_with_epochs_of_unequal_length_resume_exactly(tmp_path, accumulation, slow_steps):
    script, options = uneven(accumulation), {"every_n_train_steps": 2}
    reference = script.launch(before=without_lightnings_collective).ok()
    script.launch(tmp_path, kill_at(3), **options).killed()
    stopped = script.launch(tmp_path, At(5, lambda _: os.kill(os.getpid(), signal.SIGTERM), rank=1), **options)
    assert stopped.ends_with(143)["start"] == 2
    assert_continues(script.launch(tmp_path, **options).ok(), reference, 5, 2)
