"""Rearranges what formats 1 and 2 stored under our key into the shape of format 3. The store is not changed."""

from lightning_preempt._io.keys import KEY, OUTPUTS_KEY, StateTree

_MOVED = ("optimizer_layout", "dtypes", "start_effects", "should_stop", "configured_accumulation")
# The settings of torch's schedulers that stepping leaves alone.
_OF_SCHEDULERS = ("T_max", "T_0", "total_steps", "total_iters", "step_size", "gamma", "eta_min", "patience", "factor")


def migrate(checkpoint: StateTree) -> None:
    old = checkpoint[KEY]
    outputs = checkpoint.pop(OUTPUTS_KEY, {})
    if "moments" in old:
        return
    optimizers = {**old.get("optimizers", {}), "layout": old["optimizer_layout"]}
    optimizers.update({key: old[key] for key in ("dtypes", "start_effects") if key in old})
    optimizers["configured"] = {} if optimizers.get("setup") else {"settings": _configured(checkpoint, old)}
    checkpoint[KEY] = {
        "splits": {},
        "restructured": {},
        "weights": {},
        **{key: value for key, value in old.items() if key not in _MOVED},
        **_place_in_training(old, old["progress"], outputs),
        "optimizers": optimizers,
        "cut_short": old["cut_short"] and _place_in_training(old, old["cut_short"], outputs),
    }


def _configured(checkpoint: StateTree, old: StateTree) -> dict[str, str]:
    """What can be told of how the script set up its optimizers. Format 1 recorded nothing for that purpose."""
    found = {}
    for index, state in enumerate(checkpoint.get("lr_schedulers", ())):
        found.update({f"lr_schedulers.{index}.{key}": str(state[key]) for key in _OF_SCHEDULERS if key in state})
    found = {name: text for name, text in found.items() if name not in old.get("start_effects", {})}
    if "optimizers" in old["identity"]:
        return {**found, **old["identity"]["optimizers"]}
    hyperparameters = set(old["identity"]["hyperparameters"].values())
    for index, state in enumerate(checkpoint.get("optimizer_states", ())):
        for at, group in enumerate(state.get("param_groups", ())):
            known = (key for key, value in group.items() if type(value) is float and str(value) in hyperparameters)
            keys = {*known, *group.keys() & {"initial_lr", "max_lr"}}
            found.update({f"optimizers.{index}.param_groups.{at}.{key}": str(float(group[key])) for key in keys})
    return found


def _place_in_training(old: StateTree, progress: StateTree, outputs: StateTree) -> StateTree:
    generators = progress["generators"]
    attributes = generators.get("attributes")
    if attributes:  # Lists of step outputs had a key of their own, and no budget.
        kept = [["module", name] for name in outputs]
        attributes["lost"] = [each for each in attributes["lost"] if each["path"] not in kept]
    return {
        "generators": generators,
        "device_generator": progress["device_generator"],
        "moments": _moments(progress),
        "data": {**progress["data"], "shape": _shape_as_made(progress["data"], attributes)},
        "progress": {
            **{key: progress[key] for key in ("boundary", "loop", "metrics", "accumulate_grad_batches")},
            **{key: old[key] for key in ("should_stop", "configured_accumulation")},
            "outputs": outputs,
        },
    }


def _moments(progress: StateTree) -> StateTree:
    moments = dict(progress["starts"])
    if "epoch" not in moments:
        return moments
    arrangement = {**(progress.get("optimizers_before_epoch") or {}), "layout": progress["layout_before_epoch"]}
    moments["epoch"] = {**moments["epoch"], "optimizers": arrangement}
    return moments


def _shape_as_made(data: StateTree, attributes: StateTree | None) -> StateTree:
    """The loaders' shape was taken at the save, so it must not be compared where training had changed it."""
    made = (data["train_recipe"] or {}).get("made", {})
    has_new_batch_size = attributes and any(path[-1] == "batch_size" for path, _ in attributes["values"])

    def was_changed(name: str, value: object) -> bool:
        if name.startswith("dataset length"):
            return bool(made) and value is not None and str(value) not in made.values()
        return name.startswith("batch size") and bool(has_new_batch_size)

    return {name: value for name, value in data["shape"].items() if not was_changed(name, value)}
