"""Takes the fingerprint of the next training step when asked to, and does nothing on other steps."""

import abc
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from numbers import Real
from typing import Concatenate, NamedTuple, ParamSpec

import torch
from torch.optim import Optimizer

from lightning_preempt._checks.fingerprint import TIGHT_TOLERANCE, BatchDigest, Fingerprint
from lightning_preempt._log import log
from lightning_preempt._patches import NotPickled, Patches
from lightning_preempt._state.batches import digest_batch
from lightning_preempt._values import dtensors, generators
from lightning_preempt._values.arrays import is_array
from lightning_preempt._values.digest import digest

Listener = Callable[[Fingerprint], None]

_MAX_PARAMETERS = 64
_SAMPLES = 256  # Of the weights, whose changes are stored as numbers.
_DIGESTED = 1 << 18  # And of those that go into a digest, which shows a change in the last bit of a few.
_RUN = 64  # Those come in runs, since each jump through memory misses the cache.
_MAX_LOSSES = 8  # Of one batch, under manual optimisation.

P = ParamSpec("P")


@dataclass(eq=False)
class _Request:
    """One caller's wish for the next step, and how far that step has come."""

    on_batch: Listener
    on_step: Listener
    until_optimizer_step: bool
    weights: "_WeightSample | None" = None  # Once the batch has come.
    losses: list[float] | None = None
    backward_losses: list[torch.Tensor] = field(default_factory=list)


class _WeightSample:
    """Some of the weights that are being trained, as they stand before a step."""

    def __init__(self, trained: list[torch.Tensor]) -> None:
        trained = [each for each in trained if is_array(each) and each.is_floating_point() and each.numel()]
        self._versions = [(each, each._version) for each in trained]
        self._parameters = trained[:: 1 + len(trained) // _MAX_PARAMETERS]
        self._before = self._values()

    def after_step(self) -> Fingerprint:
        update = [
            [new - old, float(f"{spacing:.2g}")] if math.isfinite(new - old) else [0.0, 0.0]
            for (old, spacing), (new, _) in zip(self._before, self._values(), strict=False)
        ]
        untouched = [index for index, (each, version) in enumerate(self._versions) if each._version == version]
        return {
            "update": update,
            "untouched": f"{digest(untouched):x}",
            "weights": f"{digest(self._spread(_DIGESTED // _RUN, _RUN)):x}",
        }

    def _values(self) -> list[tuple[float, float]]:
        """Each with the spacing of floats around it."""
        samples = [(each.tolist(), torch.finfo(each.dtype).eps) for each in self._spread(_SAMPLES)]
        return [(value, abs(value) * epsilon) for values, epsilon in samples for value in values]

    def _spread(self, count: int, run: int = 1) -> list[torch.Tensor]:
        """About `count` runs of neighbouring weights."""
        flat = (dtensors.local(parameter).detach().reshape(-1) for parameter in self._parameters)
        return [
            each.unfold(0, min(run, len(each)), max(run, 1 + len(each) * len(self._parameters) // count))
            .to("cpu", copy=True)
            .reshape(-1)
            for each in flat
            if len(each)
        ]


def _harmless(method: Callable[Concatenate["StepRecorder", P], None]) -> Callable[Concatenate["StepRecorder", P], None]:
    """A batch or a weight that cannot be read costs the fingerprint, and never the training."""

    def guarded(recorder: "StepRecorder", /, *args: P.args, **kwargs: P.kwargs) -> None:
        try:
            method(recorder, *args, **kwargs)
        except Exception as error:
            recorder.cancel()
            log.info(f"Cannot take a fingerprint of this step ({type(error).__name__}).")

    return guarded


class Scene(NamedTuple):
    """What a step begins with."""

    device: torch.device
    optimizers: Sequence[Optimizer]
    schedulers: Sequence[object]
    stepped: Sequence[torch.Tensor]
    counters: dict[str, float]  # State that one step's loss and update do not show.
    dtypes: Collection[torch.dtype]  # That it computes in.


class StepRecorder(NotPickled, abc.ABC):
    """A driver's subclass watches its loop for just that step, and calls the three `note` methods."""

    def __init__(self, exclude: tuple[str, ...], patches: Patches) -> None:
        self._patches = patches.enter_context(Patches())
        self._excluded = [pattern for pattern in exclude if pattern.startswith("batch")]
        self._requests: list[_Request] = []
        self._is_seeded = generators.is_seeded()
        self._tolerance = TIGHT_TOLERANCE

    def record_next(self, on_batch: Listener, on_step: Listener, *, until_optimizer_step: bool = True) -> None:
        """`on_batch` gets what is known once the next batch is fetched, and `on_step` what the step adds to that."""
        if not self._requests:
            self._watch(self._patches)
        self._requests.append(_Request(on_batch, on_step, until_optimizer_step))

    def cancel(self) -> None:
        self._requests = []
        self._patches.close()

    @property
    def awaits_batch(self) -> bool:
        return any(request.weights is None for request in self._requests)

    @abc.abstractmethod
    def fetch_batch(self) -> None:
        """For a training that stops at this boundary: takes its next batch from the loaders, and trains on nothing."""

    @_harmless
    def note_batch(self, batch: object) -> None:
        if not self.awaits_batch:
            return
        scene = self._scene()
        trained = [each for each in scene.stepped if each.requires_grad]
        counters = {**scene.counters, "the number of trained parameters": len(trained)}
        for index, scheduler in enumerate(scene.schedulers):
            if _is_number(steps := getattr(scheduler, "last_epoch", None)):
                counters[f"the step of scheduler {index}"] = float(steps)  # type: ignore[arg-type]
        groups = (group for optimizer in scene.optimizers for group in optimizer.param_groups)
        states = {**generators.capture_globals(), "the accelerator": generators.capture_device(scene.device)}
        fingerprint: Fingerprint = {
            "batch": self._digest(batch),
            "counters": counters,
            "rates": [float(group["lr"]) for group in groups if _is_number(group.get("lr"))],
            "generators": {name: f"{digest(state):x}" for name, state in states.items()},
            "hardware": _hardware(scene.device),
            "is_seeded": self._is_seeded,
            "is_deterministic": torch.are_deterministic_algorithms_enabled(),
        }
        dtypes = [*scene.dtypes, *[torch.float16] * (scene.device.type != "cpu")]  # TF32 has as many digits.
        self._tolerance = max([TIGHT_TOLERANCE, *(2.5 * torch.finfo(dtype).eps for dtype in dtypes)])
        weights = _WeightSample(trained)
        for request in self._requests:
            if request.weights is None:
                request.weights = weights
                request.on_batch(fingerprint)

    def note_backward(self, loss: torch.Tensor) -> None:
        for request in self._requests:
            if request.losses is None and len(request.backward_losses) < _MAX_LOSSES:
                request.backward_losses.append(loss.detach())

    @_harmless
    def note_end_of_batch(self, loss: object, is_accumulating: Callable[[], bool]) -> None:
        """Where `loss` is no tensor, those of the backward passes stand for it."""
        for request in list(self._requests):
            if request.losses is None:
                losses = [loss] if isinstance(loss, torch.Tensor) else request.backward_losses
                request.losses = list(map(_number, losses))
            if request.weights and not (request.until_optimizer_step and is_accumulating()):
                self._requests.remove(request)
                request.on_step(
                    {"losses": request.losses, "tolerance": self._tolerance, **request.weights.after_step()}
                )
        if not self._requests:
            self.cancel()

    @abc.abstractmethod
    def _watch(self, patches: Patches) -> None: ...

    @abc.abstractmethod
    def _scene(self) -> Scene: ...

    def _digest(self, batch: object) -> BatchDigest:
        patterns = [each for pattern in self._excluded for each in (pattern, f"{pattern}.*")]
        return digest_batch(batch, lambda name: any(fnmatchcase(name, pattern) for pattern in patterns))


def _is_number(value: object) -> bool:
    return isinstance(value, Real) or (isinstance(value, torch.Tensor) and value.numel() == 1)


def _number(loss: torch.Tensor) -> float:
    return float(dtensors.local(loss).detach().real.cpu().double().sum())


def _hardware(device: torch.device) -> str:
    if device.type == "cuda":
        name = torch.cuda.get_device_name(device)
    elif device.type == "cpu":
        name = f"{torch.get_num_threads()} {torch.backends.cpu.get_cpu_capability()} threads"
    else:
        name = device.type
    return f"{name} with torch {torch.__version__}"
