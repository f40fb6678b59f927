"""Writes a checkpoint out as an ordinary file."""

import os
import shutil
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil
import torch
from safetensors.torch import save_file

from lightning_preempt._errors import ConfigurationError, StoreError
from lightning_preempt._io.fallback import load
from lightning_preempt._io.flatten import Json, is_placeholder
from lightning_preempt._io.keys import OPTIONAL_KEYS, StateTree, without_our_keys
from lightning_preempt._io.reader import LoadOptions
from lightning_preempt._io.rebuild import items_of
from lightning_preempt._log import listed, printable
from lightning_preempt._processes import this_machine
from lightning_preempt._secrets import PLACEHOLDER
from lightning_preempt._state.module import plain_name
from lightning_preempt._state.optimizers import has_zero_partitions
from lightning_preempt._store.manifest import checksum
from lightning_preempt._store.store import Store


def export(store: Store, out: Path, prefix: str | None, *, weights_only: bool) -> tuple[Store, list[str]]:
    """Returns the folder of the checkpoint that was written, and what the file lacks."""
    select = (lambda tree: _only_weights(tree, prefix or "")) if prefix or out.suffix == ".safetensors" else None
    loaded = load(store, LoadOptions(weights_only, select=select))
    state = without_our_keys(loaded.state)
    omissions = _make_ordinary(state) if out.suffix == ".ckpt" and isinstance(state, dict) else []
    try:
        with _replacing(out) as partial:
            if out.suffix == ".safetensors":
                save_file(_weights(state["state_dict"]), partial, metadata={"format": "pt"})
            else:
                with open(partial, "wb") as file:
                    torch.save(state, file)
    except (OSError, RuntimeError) as error:
        raise StoreError(printable(f"Cannot write {out}: {error}")) from None
    return loaded.folder, omissions


@contextmanager
def _replacing(out: Path) -> Iterator[Path]:
    """`out` changes only once its successor is whole, and keeps its permissions."""
    prefix = f".export-{checksum(this_machine().encode())[:8]}-"
    for left in out.parent.glob(f"{prefix}*"):  # By an export that was killed.
        pid = left.name.removeprefix(prefix)
        if pid.isdecimal() and not psutil.pid_exists(int(pid)):
            shutil.rmtree(left, ignore_errors=True)
    folder = out.with_name(f"{prefix}{os.getpid()}")
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        partial = folder / "partial"
        partial.touch()
        mode = (out if out.exists() else partial).stat().st_mode
        yield partial
        partial.chmod(mode)  # Safetensors ignores the umask.
        partial.replace(out)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _only_weights(tree: Json, prefix: str) -> Json:
    """The plugin may have saved a bare state_dict, or Fabric's state with one under each module's key."""
    state_dict = next((node for key, node in items_of(tree) if key == "state_dict"), tree)
    weights = {plain_name(str(name)): node for name, node in items_of(state_dict)}
    if state_dict is tree and (modules := {key: node for key, node in weights.items() if _is_state_dict(node)}):
        weights = {plain_name(f"{key}.{name}"): each for key, node in modules.items() for name, each in items_of(node)}
    start = f"{plain_name(prefix.strip('.'))}.".removeprefix(".")
    if not (chosen := [[name.removeprefix(start), node] for name, node in weights.items() if name.startswith(start)]):
        depth = max(1, start.count("."))
        paths = [name.split(".")[:-1] for name in weights]
        known = sorted(
            {".".join(path[:n]) + "." for path in paths for n in range(1, depth + 2) if path},
            key=lambda each: (each.count("."), each),
        )
        there = f"These exist: {listed(known, 20, ', ')}" if known else "The weights have no prefix, if there are any."
        raise ConfigurationError(f"No weight's name begins with {printable(repr(start))}. {there}")
    return {"dict": [["state_dict", {"dict": chosen}]]}


def _is_state_dict(node: Json) -> bool:
    values = [each for _, each in items_of(node)]
    return bool(values) and all(isinstance(each, dict) and each.keys() & {"tensor", "distributed"} for each in values)


def _make_ordinary(state: StateTree) -> list[str]:
    texts = _texts([state.get(key) for key in OPTIONAL_KEYS])
    omissions = []
    if stand_ins := sorted(set(filter(is_placeholder, texts)) - {PLACEHOLDER}):
        omissions.append(
            f"The hyperparameters hold {', '.join(stand_ins)}. Pass those objects to load_from_checkpoint, or export "
            "with --no-weights-only where their classes can be imported."
        )
    if PLACEHOLDER in _texts([state.get(key) for key in OPTIONAL_KEYS]):
        omissions.append("A secret among the hyperparameters was never stored. Pass it to load_from_checkpoint.")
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
    weights = {}
    seen = set()
    for name, tensor in state_dict.items():
        if not isinstance(tensor, torch.Tensor) or tensor.layout != torch.strided or tensor.dtype == torch.complex128:
            raise ConfigurationError(f"Safetensors cannot hold {name!r}. Export to a .ckpt file instead.")
        weights[name] = tensor.clone().contiguous() if id(tensor) in seen else tensor.contiguous()
        seen.add(id(tensor))
    return weights
