"""All that the tests of behaviour reach of the package's insides: what to wait for, and where to inject a fault."""

from lightning_preempt import PreemptCheckpoint, _waits
from lightning_preempt._io import plan as plan
from lightning_preempt._io.reader import LoadTarget
from lightning_preempt._io.sharded import ShardedIO
from lightning_preempt._manager import liveness
from lightning_preempt._platforms import time_limit
from lightning_preempt._session import attempt, decision, hangs, session, supervisor
from lightning_preempt._store.backends import Folder as Folder
from lightning_preempt._store.job import Job as Job
from lightning_preempt._store.store import Store


def preempt_of(trainer):
    return next(callback for callback in trainer.callbacks if isinstance(callback, PreemptCheckpoint))


def session_of(trainer):
    return preempt_of(trainer)._fit.session


def manager_of(trainer):
    return session_of(trainer).manager


def has_had_notice(trainer):
    return bool(session_of(trainer).monitor.level())


def shorten_waits(trainer, seconds):
    """As the process group's timeout would."""
    session_of(trainer)._ranks._peers._seconds = seconds


def settle(trainer):
    """Waits for the save in flight, the pruning after it, and the fingerprints."""
    assert manager_of(trainer).wait(60)
    assert manager_of(trainer).await_pruning(60)
    session_of(trainer).attempt.check.wait(60)


def save_now(trainer):
    """On every rank, and even where the checkpoint would hold nothing new."""
    session_of(trainer).attempt._save(decision.Agreement(decision.Occasion.STEP, trainer.global_step))()
    manager_of(trainer).wait()


def progress_in(url):
    """The kind of boundary, the batches done in the epoch, and the length of an accumulation window."""
    progress = ShardedIO().load(Store.open(url), LoadTarget()).state["lightning_preempt"]["progress"]
    done = progress["loop"]["epoch_loop.batch_progress"]["current"]["completed"]
    return progress["boundary"], done, progress["accumulate_grad_batches"]


def set_limits(monkeypatch=None, **seconds):
    """Without `monkeypatch`, for the rest of this process."""
    for name, value in seconds.items():
        modules = liveness, attempt, decision, session, supervisor, hangs, time_limit, _waits
        owner = next(module for module in modules if hasattr(module, name))
        (monkeypatch.setattr if monkeypatch else setattr)(owner, name, value)


def save_before_every_validation():
    """As a preemption during each would make it."""

    class Eager(attempt.Standby):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.start()

    attempt.Standby = Eager
    set_limits(SHORT_VALIDATION_SECONDS=-1)
