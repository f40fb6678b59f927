"""The least that a driver of a `Session` must do. It imports no Lightning."""

import torch

from lightning_preempt import _visits
from lightning_preempt._io.sharded import ShardedIO
from lightning_preempt._ranks.ranks import Ranks
from lightning_preempt._session.session import Session
from lightning_preempt._session.training import Boundary, BoundaryKind, Launcher, Outline, Training
from lightning_preempt._state import weights
from lightning_preempt._state.attributes.baseline import Baseline
from lightning_preempt._state.attributes.scope import Scope
from lightning_preempt._state.attributes.state import ObjectState
from lightning_preempt._values.objects import ScriptClasses


class Crash(Exception):
    pass


class Net(torch.nn.Linear):
    def __init__(self, width=2):
        super().__init__(width, 1)
        self.temperature = 1.0


class WholeModel:
    def __init__(self, module):
        self.module = module

    def weights(self):
        return weights.live_weights(self.module)

    parameters = weights

    def put_back_weights(self, saved):
        weights.put_back(self.module, saved)

    def prepare_save(self):
        pass

    def data_parallel_rank(self):
        return 0, 1


class Part:
    """Stands for the optimizers, the data and the progress, and notes what has come back before it."""

    description = {}  # noqa: RUF012
    edits = []  # noqa: RUF012

    def __init__(self, name, training):
        self.name, self.training = name, training

    def capture(self):
        return [self.training.module.bias.item(), self.training.module.temperature]

    def restore(self, saved):
        self.training.seen_by_parts.append((self.name, *map(float.__eq__, saved, self.capture())))
        return []

    def nothing(self, *_, **__):
        return []

    arrangement = arrange = changes = is_foreign = lost = split_otherwise = record_next = nothing
    awaits_batch = False

    def description_in(self, saved=None):
        return {}

    roots = description_in


class PlainTraining(Training):
    step = epoch = 0

    def __init__(self, module):
        self.module, self.model, self.device = module, WholeModel(module), torch.device("cpu")
        self.baseline = Baseline(Scope(find_weights=lambda: self.model.weights().values()))
        self.optimizers, self.data, self.recorder = (Part(name, self) for name in ("optimizers", "data", "recorder"))
        self.parts = {"progress": Part("progress", self)}
        self.seen_by_parts = []

    def outline(self):
        return Outline({}, {}, {}, {}, {}, {})

    def objects(self, *, with_self_saving=False):
        return ObjectState(self.baseline, {"module": self.module})

    def classes(self):
        return ScriptClasses()

    def checkpoint(self):
        return {"state_dict": self.module.state_dict(), "step": self.step}

    def accept(self, checkpoint, resume):
        self.step = checkpoint["step"]

    def train_one_step(self, session):
        self.module.zero_grad()
        (self.module(torch.rand(2)).square().sum() * self.module.temperature).backward()
        session.before_update()
        for parameter in self.module.parameters():
            parameter.data -= 0.1 * parameter.grad
        self.module.temperature *= 0.9
        self.step += 1


def train(settings, steps, after_step=lambda session, training: None, make_module=Net, before_start=lambda: None):
    _visits._visits.clear()  # As in a new process.
    torch.manual_seed(0)
    training = PlainTraining(make_module())
    session = Session(settings, training, ShardedIO(), Ranks(), Launcher())
    try:
        session.monitor.listen(None)
        session.open()
        session.auto_resume()
        session.after_load()
        session.after_set_up()
        before_start()
        with session.repeatable("training"):
            training.drawn_at_start = torch.rand(()).item()
        session.begin()
        training.first_step = training.step
        while training.step < steps:
            session.boundary(Boundary(BoundaryKind.BATCH, training.step))
            training.train_one_step(session)
            after_step(session, training)
        session.boundary(Boundary(BoundaryKind.END, training.step))
    except BaseException as error:
        session.close(error)
        raise
    session.close(None)
    return training
