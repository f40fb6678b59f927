"""Running sums of `self.log`, the metrics that callbacks read, and the states of torchmetrics."""

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypedDict

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torchmetrics import Metric, MetricCollection

from lightning_preempt._bases import Trainer
from lightning_preempt._lightning.private_api import RESULTS_MODULE, import_from
from lightning_preempt._state import devices
from lightning_preempt._state.module import named_modules, plain_name
from lightning_preempt._state.part import Caveat

if TYPE_CHECKING:
    from lightning.pytorch.trainer.connectors.logger_connector.result import _ResultMetric

Attributes = dict[str, Any]

_CONNECTOR = ("_callback_metrics", "_logged_metrics", "_progress_bar_metrics", "_first_loop_iter", "_current_fx")
_RESULT = ("has_reset", "_forward_cache", "_computed", "_update_count")
_COLLECTION = ("_groups", "_groups_checked", "_state_is_copy")
_MACHINERY = (
    *("_update_count", "_computed", "_forward_cache", "_cache", "_defaults", "_device", "_dtype"),
    *("_is_synced", "_to_sync", "_should_unsync", "_enable_grad", "_enable_compute_groups", "compute_on_cpu"),
)


class SavedResult(TypedDict):
    """One name that `self.log` was given."""

    meta: Attributes
    builtin_reduction: bool
    sync: Attributes
    own_group: bool
    is_tensor: bool
    state: Attributes


class SavedMetrics(TypedDict):
    """What `capture` gives."""

    connector: Attributes
    results: dict[str, SavedResult]
    modules: dict[str, Attributes]
    placement: devices.Placement  # Of all the above. Earlier checkpoints lack it.


def capture(trainer: Trainer) -> SavedMetrics:
    saved: SavedMetrics = {
        # Without `_first_loop_iter` and `_current_fx`, the first `self.log` would wipe the restored sums.
        "connector": _attributes(trainer._logger_connector, _CONNECTOR),
        "results": {key: _capture_result(result) for key, result in trainer.fit_loop.epoch_loop._results.items()},
        "modules": {
            name: _attributes(
                module, (*module._defaults, "_update_count") if isinstance(module, Metric) else _COLLECTION
            )
            for name, module in named_modules(trainer.lightning_module).items()
            if isinstance(module, Metric | MetricCollection)
        },
        "placement": [],
    }
    return {**saved, "placement": devices.placement_of(saved)}


def restore(trainer: Trainer, saved: SavedMetrics, *, running_sums: bool) -> list[Caveat]:
    modules = named_modules(trainer.lightning_module)
    saved = devices.placed(saved, saved.get("placement", True), trainer.strategy.root_device)
    vars(trainer._logger_connector).update(saved["connector"])
    if not running_sums:
        return []
    for name, state in saved["modules"].items():
        if (module := modules.get(name)) is not None:
            for attribute, value in state.items():
                setattr(module, attribute, value)
            if isinstance(module, Metric):
                module._computed = None
    results = trainer.fit_loop.epoch_loop._results
    results.clear()
    lost = []
    for key, logged in saved["results"].items():
        if (result := _restore_result(trainer, logged, modules)) is not None:
            results[key] = result
        else:
            lost.append(f"the running value of {key} starts again")
    return lost


def saved_attributes(trainer: Trainer) -> dict[int, tuple[str, ...]]:
    """By a metric's id: what `capture` holds of it, and its machinery."""
    return {
        id(module): (*module._defaults, *_MACHINERY) if isinstance(module, Metric) else (*_COLLECTION, *_MACHINERY)
        for module in trainer.lightning_module.modules()
        if Metric in type(module).__mro__ or MetricCollection in type(module).__mro__
    }


def update_counts(trainer: Trainer) -> dict[str, int]:
    """How many values each running metric has taken in. The values themselves may be times, which never repeat."""
    running = {**named_modules(trainer.lightning_module), **trainer.fit_loop.epoch_loop._results}
    counts = {name: int(each._update_count) for name, each in running.items() if isinstance(each, Metric)}
    return {name: count for name, count in counts.items() if count}


def send_to_loggers(trainer: Trainer, values: Mapping[str, float]) -> None:
    """Not through `self.log`, so the user's own metrics are untouched."""
    for logger in trainer.loggers:
        logger.log_metrics(dict(values), step=trainer.fit_loop.epoch_loop._batches_that_stepped)


def _capture_result(result: "_ResultMetric") -> SavedResult:
    meta = result.meta
    sync = result.meta.sync
    fields = {field.name: getattr(meta, field.name) for field in dataclasses.fields(meta) if field.name != "_sync"}
    return {
        "meta": {**fields, "reduce_fx": meta.reduce_fx.__name__},
        "builtin_reduction": meta.reduce_fx in (sum, min, max),
        "sync": {"_should": sync.should, "rank_zero_only": sync.rank_zero_only},
        "own_group": sync.group is not None,
        "is_tensor": result.is_tensor,
        "state": _attributes(result, (*_RESULT, *result._defaults)),
    }


def _restore_result(trainer: Trainer, saved: SavedResult, modules: Mapping[str, torch.nn.Module]) -> object:
    kinds = import_from(trainer, RESULTS_MODULE)
    metric = modules.get(plain_name(saved["meta"]["metric_attribute"] or ""))
    if saved["own_group"] or not (saved["is_tensor"] or isinstance(metric, Metric)):
        return None
    meta = kinds._Metadata(**saved["meta"])
    if saved["builtin_reduction"]:
        meta.reduce_fx = {"sum": sum, "min": min, "max": max}[saved["meta"]["reduce_fx"]]
    if not saved["is_tensor"]:  # Its path changes when a module is compiled.
        paths = (path for path, module in trainer.lightning_module.named_modules() if module is metric)
        meta.metric_attribute = next(paths)
    meta.sync = kinds._Sync(fn=trainer.strategy.reduce, **saved["sync"])
    result = kinds._ResultMetric(meta, saved["is_tensor"])
    result.to(trainer.strategy.root_device)  # Its defaults. The state comes where it was.
    vars(result).update(saved["state"] if saved["is_tensor"] else {**saved["state"], "value": metric})
    return result


def _attributes(owner: object, names: tuple[str, ...]) -> Attributes:
    found = {name: getattr(owner, name) for name in names if hasattr(owner, name)}
    detached: Attributes = apply_to_collection(found, torch.Tensor, torch.Tensor.detach)
    return detached
