"""Writes a checkpoint out as an ordinary file."""

import os
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors.torch import save_file

from lightning_preempt._errors import ConfigurationError, StoreError
from lightning_preempt._log import printable
from lightning_preempt._resume.keys import without_our_keys
from lightning_preempt._resume.model import plain_name
from lightning_preempt._store.store import Store
from lightning_preempt._transfer.ranks import Ranks
from lightning_preempt._transfer.reader import Reading
from lightning_preempt._transfer.recovery import load


def export(store: Store, out: Path, *, weights_only: bool, advance: Callable[[int], None]) -> Store:
    """Returns the folder of the checkpoint that was written."""
    loaded = load(store, Reading(Ranks(), weights_only, advance=advance))
    state, partial = without_our_keys(loaded.state), out.with_name(f".{out.name}.{os.getpid()}.partial")
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        if out.suffix == ".safetensors":
            save_file(_weights(state.get("state_dict", state)), partial, metadata={"format": "pt"})
        else:
            with open(partial, "wb") as file:
                torch.save(state, file)
        partial.replace(out)
    except (OSError, RuntimeError) as error:
        raise StoreError(printable(f"Cannot write {out}: {error}")) from None
    finally:
        if partial.exists():
            partial.unlink()
    return loaded.folder


def _weights(state_dict: dict[str, object]) -> dict[str, torch.Tensor]:
    """Safetensors has neither tied nor strided tensors, so each name gets a plain one of its own."""
    weights, seen = {}, set()
    for name, tensor in state_dict.items():
        if not isinstance(tensor, torch.Tensor) or tensor.layout != torch.strided or tensor.dtype == torch.complex128:
            raise ConfigurationError(f"Safetensors cannot hold {name!r}. Export to a .ckpt file instead.")
        weights[plain_name(name)] = tensor.clone().contiguous() if id(tensor) in seen else tensor.contiguous()
        seen.add(id(tensor))
    return weights
