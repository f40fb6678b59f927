"""Sees a loop's optimizer steps through torch's hooks, and shows its next step to the recorder."""

from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from lightning_preempt._errors import ConfigurationError
from lightning_preempt._loop.contents import Contents
from lightning_preempt._patches import Patches
from lightning_preempt._session.recorder import Scene, StepRecorder


class StepCounter:
    """Its hooks are torch's global ones, so they leave no trace on an optimizer, and see one that `state` lacks."""

    def __init__(self, contents: Contents, patches: Patches) -> None:
        self.counts = [0] * len(contents.optimizers())
        self.before_update: Callable[[], None] = lambda: None
        self._contents = contents
        self._depth = 0  # An optimizer may step another within it.
        self._spent: dict[int, tuple[torch.Tensor, int, int]] = {}  # By optimizer, one gradient as its step left it.
        self._harmless: set[int] = set()
        patches.callback(register_optimizer_step_pre_hook(torch.compiler.disable(self._before_step)).remove)
        patches.callback(register_optimizer_step_post_hook(torch.compiler.disable(self._after_step)).remove)

    @property
    def step(self) -> int:
        """Of the optimizer that has taken most."""
        return max(self.counts)

    @property
    def total(self) -> int:
        return sum(self.counts)

    def restore(self, counts: list[int]) -> None:
        """After an edit that adds or removes an optimizer, all go on from the same step."""
        self.counts = list(counts) if len(counts) == len(self.counts) else [max(counts)] * len(self.counts)

    def note_fetch(self) -> None:
        self._depth = 0  # A step may have raised.

    def spent_parameters(self) -> set[int]:
        """The ids of those whose gradients a step has used, and which only wait to be cleared."""
        spent = set[int]()
        for index, (parameter, identity, version) in self._spent.items():
            if parameter.grad is not None and (id(parameter.grad), parameter.grad._version) == (identity, version):
                spent.update(map(id, _parameters_of(self._contents.optimizers()[index])))
        return spent

    def _before_step(self, optimizer: Optimizer, *_: Any) -> None:
        if self._index_of(optimizer) is not None:
            self.before_update()
            self._depth += 1
        elif not self._depth and id(optimizer) not in self._harmless:
            if not set(map(id, self._contents.module.parameters())).isdisjoint(map(id, _parameters_of(optimizer))):
                raise ConfigurationError(
                    f"An optimizer that is not in state steps the model ({type(optimizer).__name__}), and a resume "
                    "would lose its state. Add it to state before the loop begins."
                )
            self._harmless.add(id(optimizer))

    def _after_step(self, optimizer: Optimizer, *_: Any) -> None:
        index = self._index_of(optimizer)
        if index is None:
            return
        self._depth = max(0, self._depth - 1)
        if not self._depth:
            self.counts[index] += 1
            self._spent.pop(index, None)
            parameters = (each for group in optimizer.param_groups for each in group["params"])
            if (first := next((each for each in parameters if each.grad is not None), None)) is not None:
                self._spent[index] = first, id(first.grad), first.grad._version

    def _index_of(self, optimizer: Optimizer) -> int | None:
        """A wrapper such as Lookahead calls no hook itself, and shares its groups with one that does."""
        own = enumerate(self._contents.optimizers())
        return next((at for at, each in own if each is optimizer or each.param_groups is optimizer.param_groups), None)


class LoopRecorder(StepRecorder):
    """`peek` gives the next batch, if no stream loses it by that."""

    def __init__(
        self,
        contents: Contents,
        counters: Callable[[], dict[str, float]],
        peek: Callable[[], list[object]],
        exclude: tuple[str, ...],
        patches: Patches,
    ) -> None:
        super().__init__(exclude, patches)
        self._contents = contents
        self._counters = counters
        self._peek = peek

    def fetch_batch(self) -> None:
        for batch in self._peek():
            self.note_batch(batch)

    def _watch(self, patches: Patches) -> None:
        patches.wrap(torch.autograd, "backward", self._backward)

    def _backward(self, backward: Callable[..., None], tensors: Any, *args: object, **kwargs: object) -> None:
        if isinstance(tensors, torch.Tensor) and tensors.numel() == 1:
            self.note_backward(tensors)
        backward(tensors, *args, **kwargs)

    def _scene(self) -> Scene:
        contents = self._contents
        stepped = contents.stepped_tensors(only_own=False)
        dtypes = {each.dtype for each in stepped if each.is_floating_point()}
        dtypes.update([torch.bfloat16] * (contents.device.type != "cpu"))  # We cannot see the script's autocast.
        schedulers = list(contents.schedulers.values())
        return Scene(contents.device, contents.optimizers(), schedulers, stepped, self._counters(), dtypes)


def _parameters_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return [each for group in optimizer.param_groups for each in group["params"]]
