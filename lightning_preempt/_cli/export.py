"""Writes a checkpoint out as an ordinary file."""

import os
from argparse import Namespace
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from safetensors.torch import save_file

from lightning_preempt._errors import ConfigurationError, StoreError
from lightning_preempt._io.fallback import load
from lightning_preempt._io.flatten import is_placeholder
from lightning_preempt._io.keys import OPTIONAL_KEYS, StateTree, without_our_keys
from lightning_preempt._io.reader import LoadOptions
from lightning_preempt._log import printable
from lightning_preempt._state.module import plain_name
from lightning_preempt._state.optimizers import has_zero_partitions
from lightning_preempt._store.store import Store


def export(store: Store, out: Path, *, weights_only: bool, advance: Callable[[int], None]) -> tuple[Store, list[str]]:
    """Returns the folder of the checkpoint that was written, and what the file lacks."""
    loaded = load(store, LoadOptions(weights_only, on_progress=advance))
    state, partial = without_our_keys(loaded.state), out.with_name(f".{out.name}.{os.getpid()}.partial")
    omissions = _make_ordinary(state) if out.suffix == ".ckpt" and isinstance(state, dict) else []
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        if out.suffix == ".safetensors":
            partial.touch()
            mode = partial.stat().st_mode
            save_file(_weights(state.get("state_dict", state)), partial, metadata={"format": "pt"})
            partial.chmod(mode)  # Safetensors ignores the umask.
        else:
            with open(partial, "wb") as file:
                torch.save(state, file)
        partial.replace(out)
    except (OSError, RuntimeError) as error:
        raise StoreError(printable(f"Cannot write {out}: {error}")) from None
    finally:
        if partial.exists():
            partial.unlink()
    return loaded.folder, omissions


def _make_ordinary(state: StateTree) -> list[str]:
    texts, omissions = _texts([state.get(key) for key in OPTIONAL_KEYS]), []
    if stand_ins := sorted(set(filter(is_placeholder, texts))):
        omissions.append(
            f"The hyperparameters hold {', '.join(stand_ins)}. Pass those objects to load_from_checkpoint, or export "
            "with --no-weights-only where their classes can be imported."
        )
    if has_zero_partitions(state):
        del state["optimizer_states"]
        omissions.append("The optimizer's state is left out, because it is split over the ranks, as by ZeRO.")
    return omissions


def _texts(value: object) -> Iterator[str]:
    """Looks only into plain containers: reading a config would resolve it, or run its checks."""
    if isinstance(value, Namespace):
        value = vars(value)
    if isinstance(value, dict | list | tuple):
        for each in dict.values(value) if isinstance(value, dict) else value:
            yield from _texts(each)
    elif isinstance(value, str):
        yield value


def _weights(state_dict: dict[str, object]) -> dict[str, torch.Tensor]:
    """Safetensors has neither tied nor strided tensors, so each name gets a plain one of its own."""
    weights, seen = {}, set()
    for name, tensor in state_dict.items():
        if not isinstance(tensor, torch.Tensor) or tensor.layout != torch.strided or tensor.dtype == torch.complex128:
            raise ConfigurationError(f"Safetensors cannot hold {name!r}. Export to a .ckpt file instead.")
        weights[plain_name(name)] = tensor.clone().contiguous() if id(tensor) in seen else tensor.contiguous()
        seen.add(id(tensor))
    return weights
