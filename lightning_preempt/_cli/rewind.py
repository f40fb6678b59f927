"""What `rewind` does. It writes one small record, which each later launch finds in its listing."""

from lightning_preempt._cli.inventory import Entry, only_job, take_inventory
from lightning_preempt._errors import CheckpointNotFoundError, ConfigurationError
from lightning_preempt._log import listed
from lightning_preempt._manager import liveness
from lightning_preempt._store.store import Store


class Rewind:
    """Of a job's latest training, or to step 0 of the whole job. Making one checks that it can be done."""

    def __init__(self, store: Store, step: int) -> None:
        self._inventory = take_inventory(*only_job(store))
        history = self._inventory.history
        if not history.recorded_attempts:
            raise CheckpointNotFoundError(f"{store} is no job that has trained, so there is nothing to rewind.")
        for attempts in history.trainings().values():
            if attempts[-1] in history.recorded_attempts and liveness.is_running(self._inventory.job, attempts[-1]):
                raise ConfigurationError(f"Attempt {attempts[-1].number} of {store} is running. Stop it first.")
        self._step = step
        self._fit = self._inventory.latest_training if step else None
        self.target = self._find_target() if step else None

    def carry_out(self) -> None:
        self._inventory.job.rewind(self._inventory.history, self._fit, self._step)

    def _find_target(self) -> Entry:
        """Also among those that an earlier rewind has set aside."""
        inventory = self._inventory
        training = inventory.history.line, self._fit
        usable = [
            each
            for each in inventory.entries
            if each.name.training == training and each.state in ("committed", "finished")
        ]
        target = next((each for each in usable if each.name.step <= self._step), None)
        if not usable and (earlier := [each for each in inventory.entries if each.name.attempt.line < training[0]]):
            raise CheckpointNotFoundError(
                f"{inventory.job.store} has been started over, and has no usable checkpoint since. To go on from an "
                f"earlier one, pass its URL as ckpt_path. `ls` lists them, and the newest is {earlier[0].folder}"
            )
        if target is None:
            steps = sorted({each.name.step for each in usable})
            kept = f"It has the steps {listed(steps, 20, ', ')}." if steps else "It has none at all."
            raise CheckpointNotFoundError(
                f"{inventory.job.store} has no usable checkpoint at or before step {self._step}. {kept} --to-step 0 "
                "starts it over, and keep_every_n_steps keeps older ones from now on."
            )
        return target
