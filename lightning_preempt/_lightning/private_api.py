"""Every private name of Lightning that we use, checked before training, and the two package names that it goes by.

Why no public hook serves in place of each patch:

- `prepare_data`, on its connector's class: Lightning prepares the data and starts the loggers before any hook.
- `resume_start`: setting `ckpt_path` in `setup` has no effect.
- `restore_callbacks`: only its end shows what all the load hooks have set.
- `restore_training_state`: the optimizers need their saved groups after `on_fit_start`, and before they are loaded.
- The fit loop's `run`: `on_train_end` comes before the module's own, and not at all if nothing is left to train.
- Its `on_run_start`, `on_advance_start` and `on_run_end`: we must come before any other callback's hook.
- The epoch loop's `advance` and `on_advance_end`: the boundaries.
- `_is_max_limit_reached`: a resume before the last validation would skip it.
- `setup_data`, `_load_combined_loader_states`, `_get_iterator`: Lightning makes and starts the loaders in one call.
- `Strategy.setup_optimizers`: no hook says that training has set up its optimizers again.
- `Strategy.load_model_state_dict`: layers that training has added do not exist yet when Lightning loads.
- `register_signal_handlers`, `_broadcast_sigterm_tensor`: Lightning's handler for SIGTERM can hang the ranks, exits
  with 0, and comes only after the restore.
- `convert_input`, `Strategy.backward`, both optimisation loops' `run`: no hook sees a batch before the script's
  transforms, or a step before other callbacks.
- ModelCheckpoint's `_save_checkpoint` and `_monitor_candidates`: no hook tells what it writes, or when it ranks.
- A strategy's methods that save and load state: Lightning would gather a sharded state, and bypass the `CheckpointIO`.

A loader's iterator that was made during a fit keeps our wrappers, since its workers may outlive the fit.
"""

import importlib
from collections.abc import Callable
from functools import partial
from operator import attrgetter
from types import ModuleType

from lightning_preempt._bases import Trainer
from lightning_preempt._errors import UnsupportedError

# By the path to their owner from one of `_samples`. We do without a name that ends in "?" where it is missing.
PRIVATE_NAMES = {
    "Trainer": "_accelerator_connector _val_check_time_interval?",
    "Trainer._checkpoint_connector": """
        _ckpt_path _loaded_checkpoint _parse_ckpt_path dump_checkpoint restore_callbacks restore_training_state
        resume_start""",
    "Trainer._data_connector": "prepare_data",
    "Trainer._logger_connector": "_callback_metrics _current_fx _first_loop_iter _logged_metrics _progress_bar_metrics",
    "Trainer._signal_connector": "_get_current_signal_handlers _original_handlers register_signal_handlers",
    "Trainer.strategy": "_checkpoint_io",
    "Trainer.fit_loop": """
        _combined_loader _data_fetcher _data_source _last_train_dl_reload_epoch _load_combined_loader_states _restarting
        _should_reload_train_dl on_advance_start on_iteration_done? on_run_end on_run_start run
        setup_data""",
    "Trainer.fit_loop.epoch_loop": """
        _batches_that_stepped _broadcast_sigterm_tensor? _num_ready_batches_reached _results _should_check_val_fx
        advance automatic_optimization.run manual_optimization.run on_advance_end""",
    "Trainer.fit_loop.epoch_loop.val_loop": """
        _combined_loader _data_source _last_val_dl_reload_epoch _seen_batches_per_dataloader _should_reload_val_dl
        setup_data""",
    "LightningModule": """
        _current_fx_name _device _dtype _hparams_initial? _metric_attributes _param_requires_grad_state _trainer""",
    "CombinedLoader": "_flattened _iterator._consumed _iterator._idx _mode",
    "DDPStrategy": "_start_method _timeout",
    "BaseFinetuning": "_restarting",
    "LearningRateFinder": "_early_exit",
    "Timer": "_duration",
    "ModelCheckpoint": """
        _last_checkpoint_saved _last_global_step_saved _link_checkpoint _monitor_candidates _save_checkpoint""",
    "WandbLogger": "_experiment? _id? _wandb_init?",
    "MLFlowLogger": "_initialized? _mlflow_client? _run_id?",
    "fetchers": "_PrefetchDataFetcher",
    "Fetcher": "_batch? _combined_loader batches done fetched iterator length",
    "results": "_Metadata._sync _ResultMetric _Sync._should",
    "ResultMetric": "_computed _defaults _forward_cache _update_count has_reset",
    "fit_loop": "_is_max_limit_reached",
    "training_epoch_loop": "_is_max_limit_reached",
    "call": "_call_setup_hook",
    "checkpoint_connector": "_CheckpointConnector",
    "data_connector": "_DataConnector",
}
RESULTS_MODULE = "trainer.connectors.logger_connector.result"


def check_lightning(trainer: Trainer) -> None:
    samples = _samples(trainer)
    for owner, names in PRIVATE_NAMES.items():
        root = owner.partition(".")[0]
        for path in (f"{owner}.{name}" for name in names.split() if not name.endswith("?")):
            try:
                attrgetter(path.partition(".")[2])(samples[root]())
            except (AttributeError, ImportError, TypeError):
                raise UnsupportedError(
                    f"Lightning {import_from(trainer).__version__} has no {path}, which an exact resume needs. "
                    "Upgrade lightning-preempt, or install a Lightning from 2.4 to 2.6."
                ) from None


def import_from(trainer: Trainer, name: str = "") -> ModuleType:
    """A module of `lightning.pytorch` or of `pytorch_lightning`, whichever made this Trainer."""
    root = type(trainer.fit_loop).__module__.partition(".loops")[0]
    return importlib.import_module(f"{root}.{name}".rstrip("."))


def _samples(trainer: Trainer) -> dict[str, Callable[[], object]]:
    """Objects to look at in place of those that a fit makes later, or never."""
    module = partial(import_from, trainer)

    def result_metric() -> object:
        results = module(RESULTS_MODULE)
        return results._ResultMetric(results._Metadata("training_step", "loss"), is_tensor=False)

    return {
        "Trainer": lambda: trainer,
        "LightningModule": lambda: module().LightningModule(),
        "CombinedLoader": lambda: iter(module("utilities").CombinedLoader([[0]], "max_size_cycle")),
        "DDPStrategy": lambda: module("strategies").DDPStrategy(),
        "BaseFinetuning": lambda: module("callbacks").BaseFinetuning(),
        "LearningRateFinder": lambda: module("callbacks").LearningRateFinder(),
        "Timer": lambda: module("callbacks").Timer(),
        "ModelCheckpoint": lambda: module("callbacks").ModelCheckpoint(),
        "WandbLogger": lambda: module("loggers").WandbLogger,
        "MLFlowLogger": lambda: module("loggers").MLFlowLogger,
        "fetchers": lambda: module("loops.fetchers"),
        "Fetcher": lambda: module("loops.fetchers")._PrefetchDataFetcher(),
        "results": lambda: module(RESULTS_MODULE),
        "ResultMetric": result_metric,
        "fit_loop": lambda: module("loops.fit_loop"),
        "training_epoch_loop": lambda: module("loops.training_epoch_loop"),
        "call": lambda: module("trainer.call"),
        "checkpoint_connector": lambda: module("trainer.connectors.checkpoint_connector"),
        "data_connector": lambda: module("trainer.connectors.data_connector"),
    }
