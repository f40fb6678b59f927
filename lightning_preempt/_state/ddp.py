"""What DistributedDataParallel learns as it runs, and forgets in a restart."""

from collections.abc import Callable
from typing import TypedDict

import torch
from torch.nn.parallel import DistributedDataParallel

from lightning_preempt._state.module import named_parameters
from lightning_preempt._state.part import Caveat


class SavedDdp(TypedDict):
    """What `DdpState` stores."""

    order: list[str] | None  # Of the parameters in the gradient buckets.
    broadcasts_buffers: bool


class DdpState:
    """DDP regroups its gradients after the first step. From three ranks up, that decides the order of summation."""

    def __init__(self, wrapped_model: Callable[[], torch.nn.Module | None], ranks: int) -> None:
        self._wrapped_model = wrapped_model
        self._ranks = ranks
        self._order: list[str] | None = None

    def capture(self) -> SavedDdp | None:
        ddp = self._wrapped_model()
        if not isinstance(ddp, DistributedDataParallel):
            return None
        if self._order is None and self._matters(ddp) and not ddp.static_graph:
            # The next forward pass would do this anyway.
            ddp._has_rebuilt_buckets |= ddp.reducer._rebuild_buckets()
            if ddp._has_rebuilt_buckets:
                self._order = _bucket_order(ddp)
        # After a validation, the next forward pass does not broadcast the buffers.
        return {"order": self._order, "broadcasts_buffers": ddp.require_forward_param_sync}

    def restore(self, saved: SavedDdp | None) -> list[Caveat]:
        ddp = self._wrapped_model()
        if not saved or not isinstance(ddp, DistributedDataParallel):
            return []
        ddp.require_forward_param_sync = saved["broadcasts_buffers"]
        if ddp._comm_hooks:
            return ["the state of a DDP communication hook is not saved"]
        if not self._matters(ddp):
            return []
        parameters = named_parameters(ddp.module)
        if ddp.static_graph or (saved["order"] and set(saved["order"]) != set(_bucket_order(ddp))):
            return ["DDP sums the first step's gradients in another order"]
        if saved["order"]:
            _rebuild(ddp, [parameters[name] for name in saved["order"]])
            self._order = saved["order"]
        return []

    def _matters(self, ddp: DistributedDataParallel) -> bool:
        return bool(self._ranks > 2 and (ddp.static_graph or not ddp.find_unused_parameters))


def _bucket_order(ddp: DistributedDataParallel) -> list[str]:
    """Allocates a copy of the gradients, so it is not for every save."""
    names = {id(parameter): name for name, parameter in named_parameters(ddp.module).items()}
    return [names[id(p)] for bucket in ddp.reducer._get_zeros_like_grad_buckets() for p in bucket.parameters()]


def _rebuild(ddp: DistributedDataParallel, order: list[torch.nn.Parameter]) -> None:
    """Shows the reducer a backward pass of zeros in which the gradients come in the saved order."""
    ddp.reducer.prepare_for_forward()
    ddp.reducer.prepare_for_backward([])
    tables = (torch.nn.Embedding, torch.nn.EmbeddingBag)
    sparse = {id(module.weight) for module in ddp.modules() if isinstance(module, tables) and module.sparse}
    for parameter in order:
        zeros = torch.zeros_like(parameter)
        parameter.requires_grad_().backward(zeros.to_sparse(1) if id(parameter) in sparse else zeros)
    ddp._has_rebuilt_buckets = ddp.reducer._rebuild_buckets()
    ddp.zero_grad()
