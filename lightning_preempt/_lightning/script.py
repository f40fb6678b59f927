"""The script's own objects: where the search for state begins, and which of them have hooks of their own."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence

from lightning_preempt._bases import Trainer
from lightning_preempt._lightning import metrics
from lightning_preempt._lightning.private_api import import_from
from lightning_preempt._lightning.strategies import StrategyAdapter
from lightning_preempt._state.attributes.baseline import Baseline
from lightning_preempt._state.attributes.restore import live_values
from lightning_preempt._state.attributes.scope import SavedElsewhere, Scope
from lightning_preempt._state.attributes.state import ObjectState
from lightning_preempt._state.optimizers import zero_partition
from lightning_preempt._state.weights import live_weights
from lightning_preempt._values.objects import ScriptClasses

_NOT_THE_SCRIPTS = ("lightning", "pytorch_lightning", "lightning_fabric", "lightning_preempt", "torch", "torchmetrics")
_MODULE_MACHINERY = frozenset(
    [
        "_current_fx_name",
        "_device",
        "_dtype",
        "_hparams_initial",
        "_metric_attributes",
        "_param_requires_grad_state",
        "_trainer",
    ]
)
_STATE_OF_OPTIMIZER = ("state", "param_groups", "defaults")
# These report, or follow the clock or the disk, and are left as their own hooks leave them.
_LEFT_ALONE = ("Timer", "ProgressBar", "Checkpoint", "ThroughputMonitor", "LearningRateMonitor", "ModelSummary")


class Script:
    """One fit's module, datamodule, callbacks and optimizers."""

    def __init__(
        self, trainer: Trainer, strategy: StrategyAdapter, exclude: Sequence[str] = (), include: Sequence[str] = ()
    ) -> None:
        self._trainer = trainer
        self._strategy = strategy
        self.scope = Scope(
            exclude,
            include,
            ignored=_MODULE_MACHINERY | strategy.machinery,
            device=trainer.strategy.root_device,
            find_weights=lambda: live_weights(trainer.lightning_module).values(),
            find_saved_elsewhere=self._saved_elsewhere,
        )
        self.baseline = Baseline(self.scope)

    def state(
        self,
        loaders: Mapping[str, object] | None = None,
        streams: Mapping[str, bool] | None = None,
        *,
        with_lightnings: bool = False,
    ) -> ObjectState:
        """Those of Lightning's own callbacks that have a state_dict count only `with_lightnings`."""
        trainer = self._trainer
        roots = self.roots(with_lightnings=with_lightnings)
        self.scope.fence = {*map(id, roots.values()), *map(id, trainer.callbacks)}
        format_1 = {
            "loaders": list((loaders or {}).values()),
            "module": roots["module"],
            "datamodule": trainer.datamodule,
        }
        return ObjectState(self.baseline, {**(loaders or {}), **roots}, format_1, streams)

    def roots(self, *, with_lightnings: bool = False) -> dict[str, object]:
        trainer = self._trainer
        counts = Counter[str]()
        roots: dict[str, object] = {
            "module": trainer.lightning_module,
            "datamodule": trainer.datamodule,
            "trainer": trainer,
        }
        left_alone = tuple(getattr(import_from(trainer, "callbacks"), name) for name in _LEFT_ALONE)
        for callback in trainer.callbacks:
            counts[name := type(callback).__name__] += 1
            if not isinstance(callback, left_alone) and (with_lightnings or not _saves_itself(type(callback))):
                roots[f"callbacks.{name}" + f".{counts[name]}" * (counts[name] > 1)] = callback
        return {**roots, **{f"optimizers.{index}": each for index, each in enumerate(self._strategy.optimizers())}}

    def classes(self) -> ScriptClasses:
        def live() -> Iterator[object]:  # Only if a load asks for a class.
            yield from live_values(self.scope, self.roots())

        return ScriptClasses(live())

    def has_hook(self, *names: str, with_lightnings: bool = False, only_in_model: bool = False) -> bool:
        """Whether the script defines one of these methods, on a submodule, a callback or the like."""
        trainer = self._trainer
        helpers = [] if only_in_model else [trainer.datamodule, *trainer.callbacks]
        things = [*trainer.lightning_module.modules(), *self._strategy.optimizers(), *helpers]
        bases = {base for cls in set(map(type, things)) for base in cls.__mro__}
        namespaces = [
            *(vars(base) for base in bases if is_scripts(base) or (with_lightnings and _is_lightnings_callback(base))),
            *(vars(each) for each in (trainer.lightning_module, *helpers) if each is not None),
        ]
        return any(name in namespace for namespace in namespaces for name in names)

    def _saved_elsewhere(self) -> SavedElsewhere:
        """Lightning's checkpoint and our other parts hold these very objects. Others of their classes are searched."""
        trainer = self._trainer
        found: dict[int, Collection[str] | None] = dict(metrics.saved_attributes(trainer))
        whole: list[object] = [config.scheduler for config in trainer.lr_scheduler_configs]
        whole.append(getattr(trainer.precision_plugin, "scaler", None))
        for optimizer in {*trainer.optimizers, *self._strategy.optimizers()}:
            found[id(optimizer)] = _STATE_OF_OPTIMIZER
            whole += [zero_partition(optimizer), *map(vars(optimizer).get, _STATE_OF_OPTIMIZER)]
        return {**found, **{id(each): None for each in whole if each is not None}}


def is_scripts(cls: type) -> bool:
    return cls.__module__.partition(".")[0] not in _NOT_THE_SCRIPTS


def _saves_itself(callback: type) -> bool:
    is_stateful = any("state_dict" in vars(base) for base in callback.__mro__ if _is_lightnings_callback(base))
    return is_stateful and not is_scripts(callback)


def _is_lightnings_callback(cls: type) -> bool:
    return ".callbacks." in cls.__module__ and cls.__name__ != "Callback"
