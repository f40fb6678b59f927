"""The top-level keys that we add to Lightning's checkpoint, and those that a resume can do without."""

from typing import Any

StateTree = dict[str, Any]  # A Lightning checkpoint. The values are the user's.

KEY = "lightning_preempt"
OUTPUTS_KEY = "lightning_preempt_outputs"  # Only in formats 1 and 2.

# An object in these that cannot be loaded safely is no obstacle.
OPTIONAL_KEYS = (
    "hyper_parameters",
    "hparams_type",
    "datamodule_hyper_parameters",
    "datamodule_hparams_type",
    OUTPUTS_KEY,
)


def without_our_keys(checkpoint: StateTree) -> StateTree:
    if type(checkpoint) is not dict:  # The plugin saves any value.
        return checkpoint
    return {key: value for key, value in checkpoint.items() if key not in (KEY, OUTPUTS_KEY)}
