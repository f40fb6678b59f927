"""Takes the fingerprint of the next training step when asked to, and does nothing on other steps."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from numbers import Real
from typing import Any, Concatenate, ParamSpec

import torch

from lightning_preempt._bases import Trainer
from lightning_preempt._checks.fingerprint import TIGHT_TOLERANCE, BatchDigest, Fingerprint
from lightning_preempt._lightning import metrics
from lightning_preempt._lightning.combined_loader import TrackedLoaders
from lightning_preempt._lightning.strategies import StrategyAdapter
from lightning_preempt._log import log
from lightning_preempt._patches import NotPickled, Patches
from lightning_preempt._session.identity import run_conditions
from lightning_preempt._session.training import Listener
from lightning_preempt._state.batches import digest_batch
from lightning_preempt._values import dtensors, generators
from lightning_preempt._values.arrays import is_array
from lightning_preempt._values.digest import digest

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


class StepRecorder(NotPickled):
    """Patches the loop for just that step.

    No hook gets a batch before the script's transforms do, and those cannot run for a job that is stopping. And what a
    hook would see after the step depends on its place among the callbacks.
    """

    def __init__(self, trainer: Trainer, strategy: StrategyAdapter, exclude: tuple[str, ...], patches: Patches) -> None:
        self._trainer = trainer
        self._strategy = strategy
        self._patches = patches.enter_context(Patches())
        self._excluded = [pattern for pattern in exclude if pattern.startswith("batch")]
        self._requests: list[_Request] = []
        self._is_seeded = run_conditions()["is_seeded"]

    def record_next(self, on_batch: Listener, on_step: Listener, *, until_optimizer_step: bool = True) -> None:
        """`on_batch` gets what is known once the next batch is fetched, and `on_step` what the step adds to that."""
        if not self._requests:
            trainer = self._trainer
            epoch_loop = self._trainer.fit_loop.epoch_loop
            self._patches.wrap(trainer.precision_plugin, "convert_input", self._convert_input)
            self._patches.wrap(trainer.strategy, "backward", self._backward)
            for optimization in (epoch_loop.automatic_optimization, epoch_loop.manual_optimization):
                self._patches.wrap(optimization, "run", self._train_on_batch)
        self._requests.append(_Request(on_batch, on_step, until_optimizer_step))

    def cancel(self) -> None:
        self._requests = []
        self._patches.close()

    @property
    def awaits_batch(self) -> bool:
        return any(request.weights is None for request in self._requests)

    def fetch_batch(self) -> None:
        """For a fit that stops at this boundary: takes its next batch from the loaders, and trains on nothing."""
        fetcher = self._trainer.fit_loop._data_fetcher
        loaders: object = fetcher and fetcher._combined_loader
        if isinstance(loaders, TrackedLoaders):
            for batch in loaders.peek():
                self._note_batch(batch)

    def _convert_input(self, convert: Callable[[object], object], batch: object) -> object:
        if self._trainer.training and self.awaits_batch:
            self._note_batch(batch)
        return convert(batch)

    def _backward(self, backward: Callable[..., object], loss: torch.Tensor, *args: object, **kwargs: object) -> object:
        for request in self._requests:
            if request.losses is None and len(request.backward_losses) < _MAX_LOSSES:
                request.backward_losses.append(loss.detach())
        return backward(loss, *args, **kwargs)

    def _train_on_batch(self, run: Callable[..., object], *args: object, **kwargs: object) -> object:
        outputs = run(*args, **kwargs)
        if self.awaits_batch:  # With `dataloader_iter`, the batch is known only now.
            self._note_batch(getattr(self._trainer.fit_loop._data_fetcher, "_batch", None))
        self._note_outputs(outputs)
        return outputs

    @_harmless
    def _note_outputs(self, outputs: object) -> None:
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        for request in list(self._requests):
            if request.losses is None:
                request.losses = list(
                    map(_number, [loss] if isinstance(loss, torch.Tensor) else request.backward_losses)
                )
            if request.weights and not (request.until_optimizer_step and self._strategy.is_accumulating()):
                self._requests.remove(request)
                request.on_step(
                    {"losses": request.losses, "tolerance": self._tolerance(), **request.weights.after_step()}
                )
        if not self._requests:
            self.cancel()

    @_harmless
    def _note_batch(self, batch: object) -> None:
        trainer = self._trainer
        device = self._trainer.strategy.root_device
        trained = [each for each in self._strategy.stepped_tensors() if each.requires_grad]
        states = {**generators.capture_globals(), "the accelerator": generators.capture_device(device)}
        fingerprint: Fingerprint = {
            "batch": self._digest(batch),
            "counters": self._counters(len(trained)),
            "rates": [float(group["lr"]) for group in _groups(trainer) if _is_number(group.get("lr"))],
            "generators": {name: f"{digest(state):x}" for name, state in states.items()},
            "hardware": _hardware(device),
            "is_seeded": self._is_seeded,
            "is_deterministic": torch.are_deterministic_algorithms_enabled(),
        }
        weights = _WeightSample(trained)
        for request in self._requests:
            if request.weights is None:
                request.weights = weights
                request.on_batch(fingerprint)

    def _digest(self, batch: object) -> BatchDigest:
        patterns = [each for pattern in self._excluded for each in (pattern, f"{pattern}.*")]
        return digest_batch(batch, lambda name: any(fnmatchcase(name, pattern) for pattern in patterns))

    def _counters(self, trained: int) -> dict[str, float]:
        """State that one step's loss and update do not show."""
        trainer = self._trainer
        counters: dict[str, float] = {
            "global_step": trainer.global_step,
            "current_epoch": trainer.current_epoch,
            "the number of trained parameters": trained,
            **{f"the count of values in {name}": count for name, count in metrics.update_counts(trainer).items()},
        }
        for index, config in enumerate(trainer.lr_scheduler_configs):
            if _is_number(steps := getattr(config.scheduler, "last_epoch", None)):
                counters[f"the step of scheduler {index}"] = float(steps)  # type: ignore[arg-type]
        return counters

    def _tolerance(self) -> float:
        trainer = self._trainer
        precision = str(self._trainer.precision)
        dtypes = {each.dtype for each in trainer.lightning_module.parameters() if each.is_floating_point()}
        if "bf16" in precision or "engine" in precision:
            dtypes.add(torch.bfloat16)
        if "16" in precision or trainer.strategy.root_device.type != "cpu":
            dtypes.add(torch.float16)  # TF32 has as many digits.
        return max([TIGHT_TOLERANCE, *(2.5 * torch.finfo(dtype).eps for dtype in dtypes)])


def _groups(trainer: Trainer) -> list[dict[str, Any]]:
    return [group for optimizer in trainer.optimizers for group in optimizer.param_groups]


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
