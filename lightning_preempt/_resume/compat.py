"""What we need of Lightning, checked before training, and the two package names that it goes by."""

import importlib
from operator import attrgetter
from typing import Any

from lightning_preempt._errors import ConfigurationError

_NEEDED = [
    "_checkpoint_connector._loaded_checkpoint",
    "_checkpoint_connector.dump_checkpoint",
    "_checkpoint_connector.restore_callbacks",
    "_checkpoint_connector.restore_datamodule",
    "_checkpoint_connector.restore_model",
    "_checkpoint_connector.restore_lr_schedulers",
    "_checkpoint_connector.restore_optimizers",
    "_checkpoint_connector.restore_precision_plugin_state",
    "_checkpoint_connector.restore_training_state",
    "_checkpoint_connector.resume_start",
    "_logger_connector._callback_metrics",
    "_logger_connector._current_fx",
    "_logger_connector._first_loop_iter",
    "_logger_connector._logged_metrics",
    "_logger_connector._progress_bar_metrics",
    "_signal_connector._original_handlers",
    "_signal_connector.register_signal_handlers",
    "fit_loop._combined_loader",
    "fit_loop._data_fetcher",
    "fit_loop._last_train_dl_reload_epoch",
    "fit_loop._load_combined_loader_states",
    "fit_loop._restarting",
    "fit_loop.on_advance_end",
    "fit_loop.on_advance_start",
    "fit_loop.on_run_start",
    "fit_loop.setup_data",
    "fit_loop.epoch_loop._num_ready_batches_reached",
    "fit_loop.epoch_loop._results",
    "fit_loop.epoch_loop._should_check_val_fx",
    "fit_loop.epoch_loop.advance",
    "fit_loop.epoch_loop.on_advance_end",
    "fit_loop.epoch_loop.val_loop._last_val_dl_reload_epoch",
    "fit_loop.epoch_loop.val_loop._seen_batches_per_dataloader",
    "fit_loop.epoch_loop.val_loop.setup_data",
]


def lightning_module(trainer: Any, name: str = "") -> Any:
    """A module of `lightning.pytorch` or of `pytorch_lightning`, whichever made this Trainer."""
    root = type(trainer.fit_loop).__module__.partition(".loops")[0]
    return importlib.import_module(f"{root}.{name}".rstrip("."))


def check_lightning(trainer: Any) -> None:
    for path in _NEEDED:
        try:
            attrgetter(path)(trainer)
        except AttributeError:
            raise ConfigurationError(
                f"Lightning {lightning_module(trainer).__version__} has no Trainer.{path}, which an exact resume "
                "needs. Upgrade lightning-preempt, or install a Lightning from 2.4 to 2.6."
            ) from None


def is_trial_run(trainer: Any) -> bool:
    """Whether this `fit` is a `fast_dev_run` or the Tuner's, which must neither resume nor be saved."""
    return bool(trainer.fast_dev_run) or any(getattr(callback, "_early_exit", False) for callback in trainer.callbacks)
