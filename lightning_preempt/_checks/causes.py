"""What most likely lies behind a difference, and what the user can do about it."""

from lightning_preempt._checks.fingerprint import Fingerprint, Quantity, moved_generators

_HIDDEN_STATE = "a global, a closure, a class attribute, C code or something named in exclude_state"
_KEEP_IT = "Keep such state in an attribute or a loop's state, or save it in on_save_checkpoint"

_AFTER_RESUME = {
    Quantity.DATA: (
        "files that have changed or are listed in another order, or a dataset, sampler or transform with state in "
        f"{_HIDDEN_STATE}. Sort lists of files. {_KEEP_IT}"
    ),
    Quantity.COUNTERS: (
        "a scheduler or a metric that a hook makes anew, or whose state_dict leaves something out. Make it once, "
        "before training starts"
    ),
    Quantity.LOSS: (
        f"the model or a callback has state in {_HIDDEN_STATE}, or draws from the clock or the system. {_KEEP_IT}"
    ),
    Quantity.RATES: f"a schedule that follows the clock, or has state in {_HIDDEN_STATE}. {_KEEP_IT}",
    Quantity.UPDATE: (
        "an optimizer whose state_dict leaves something out, a backward hook that an earlier epoch registered, or "
        f"clipping with state in {_HIDDEN_STATE}. {_KEEP_IT}"
    ),
}
_UNSEEDED = "the script does not seed its generators. Call lightning.seed_everything(0, workers=True) first"
_SEED_IT = "Give a seed to each generator that you make"
_BETWEEN_RUNS = {
    Quantity.DATA: (
        f"a shuffle, split or augmentation with a generator of its own, or the order of a set or of a folder's files. "
        f"{_SEED_IT}. Sort what you list, and set PYTHONHASHSEED"
    ),
    Quantity.COUNTERS: "something is logged or scheduled by the clock. Do that by steps",
    Quantity.LOSS: f"the model draws from a generator of its own, or from the clock. {_SEED_IT}",
    Quantity.RATES: "a schedule that follows the clock. Make it follow the steps",
    Quantity.UPDATE: f"the optimizer or a callback draws from a generator of its own. {_SEED_IT}",
}
OF_SAVING = "on_save_checkpoint or a state_dict changes what we cannot undo, such as a global. Make it change nothing"
OF_NO_RESUME = "auto_resume is off, or job_id or name is new at each launch. Make them the same for every attempt"
OF_ROUNDING = (
    "kernels that are not deterministic, or sums in another order, since the difference is only rounding. Pass "
    "Trainer(deterministic=True)"
)


def after_resume(quantity: Quantity, before: Fingerprint, now: Fingerprint) -> str:
    found = [_AFTER_RESUME[quantity]]
    if not now.get("is_seeded", True):
        found.insert(0, _UNSEEDED)
    if moved := moved_generators(before, now):
        found.insert(0, f"an extra or a missing draw from the generator of {' and of '.join(moved)}")
    if quantity >= Quantity.LOSS and (old := before.get("hardware")) != (new := now.get("hardware")):
        found.insert(0, f"random numbers that depend on the hardware, which was {old} and is {new}")
    return "; or ".join(found)


def between_runs(quantity: Quantity, now: Fingerprint) -> str:
    return _BETWEEN_RUNS[quantity] if now.get("is_seeded", True) else _UNSEEDED


def of_other_start(now: Fingerprint) -> str:
    return "the model is built before the script seeds" if now.get("is_seeded", True) else _UNSEEDED
