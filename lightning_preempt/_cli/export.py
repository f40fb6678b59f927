"""Writes a checkpoint out as an ordinary file."""

import os
import pickle
import shutil
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, TypeVar

import psutil
import torch
from safetensors.torch import save_file

from lightning_preempt._cli.inventory import only_job, take_inventory
from lightning_preempt._errors import CheckpointNotFoundError, ConfigurationError, PreemptError, StoreError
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
from lightning_preempt._store.chunks import ChunkStore
from lightning_preempt._store.manifest import checksum
from lightning_preempt._store.store import Store

T = TypeVar("T")


class Selection(NamedTuple):
    """What to write."""

    prefix: str | None = None
    step: int | None = None
    best: bool = False
    dtype: str | None = None


def export(store: Store, out: Path, wanted: Selection, *, weights_only: bool) -> tuple[str, list[str]]:
    """Returns where the state came from, and what the file lacks."""
    prefix = wanted.prefix or ("" if out.suffix == ".safetensors" else None)
    try:
        with _replacing(out) as partial:
            if wanted.best:
                source, state = _read_best(store, partial.with_name("best"), prefix, weights_only=weights_only)
            else:
                source, state = _read(store, wanted.step, prefix, weights_only=weights_only)
            if wanted.prefix and out.suffix == ".safetensors":
                _refuse_adapters(state["state_dict"])
            if wanted.dtype:
                _cast(state.get("state_dict", state), getattr(torch, wanted.dtype))
            omissions = _make_ordinary(state) if out.suffix == ".ckpt" and isinstance(state, dict) else []
            if out.suffix == ".safetensors":
                save_file(_weights(state["state_dict"]), partial, metadata={"format": "pt"})
            else:
                with open(partial, "wb") as file:
                    torch.save(state, file)
    except PreemptError:
        raise
    except (OSError, RuntimeError) as error:
        raise StoreError(printable(f"Cannot write {out}: {error}")) from None
    return source, omissions


def _read(store: Store, step: int | None, prefix: str | None, *, weights_only: bool) -> tuple[str, StateTree]:
    if step is not None:
        entries = take_inventory(*only_job(store)).entries
        if not (found := [entry for entry in entries if entry.name.step == step]):
            known = listed(sorted({entry.name.step for entry in entries}), 20, ", ") or "none"
            raise CheckpointNotFoundError(f"{store} has no checkpoint of step {step}. It has: {known}.")
        if len({entry.name.training for entry in found}) > 1:
            urls = listed([entry.folder for entry in found])
            raise ConfigurationError(f"Several trainings have a checkpoint of step {step}. Give the URL of one: {urls}")
        store = found[0].folder  # The newest, as from after a validation or the hooks at the end.
    select = None if prefix is None else lambda tree: _only_weights(tree, prefix)
    loaded = load(store, LoadOptions(weights_only, select=select))
    return loaded.folder.url, without_our_keys(loaded.state)


def _read_best(store: Store, scratch: Path, prefix: str | None, *, weights_only: bool) -> tuple[str, StateTree]:
    """ModelCheckpoint's best file, from among the synced ones."""
    inventory = take_inventory(*only_job(store))
    newest = next(iter(inventory.candidates()), None)
    if not (newest and (best := newest.best)):
        raise CheckpointNotFoundError(
            f"{store} has no best model. That takes a ModelCheckpoint with a monitor, whose files are synced. If "
            "ShardedCheckpointIO has written it as a folder, fetch that with `files`, and export it from there."
        )
    if best["score"] is None:
        raise CheckpointNotFoundError(
            f"{store} has no best model, since {printable(str(best['monitor']))} was never finite. `files` fetches "
            "what ModelCheckpoint has written."
        )
    file = newest.synced[str(best["source"])][str(best["file"])]
    ChunkStore(inventory.job.store).fetch(file, str(scratch), os.replace, lambda size: None)
    try:
        state = torch.load(scratch, "cpu", weights_only=weights_only)
    except pickle.UnpicklingError:
        raise ConfigurationError(
            f"{printable(str(best['file']))} holds pickled objects. Pass --no-weights-only, or fetch it with `files`."
        ) from None
    if prefix is not None:
        state = {"state_dict": _under({plain_name(name): each for name, each in state["state_dict"].items()}, prefix)}
    return f"{best['file']} of {newest.folder.url}", state


def _cast(state_dict: StateTree, dtype: torch.dtype) -> None:
    for name, tensor in state_dict.items():
        if isinstance(tensor, torch.Tensor) and tensor.is_floating_point():
            state_dict[name] = tensor.to(dtype)
            if state_dict[name].isinf().sum() > tensor.isinf().sum():
                raise ConfigurationError(f"{name!r} holds values that are too large for {dtype}. Choose another.")


def _refuse_adapters(state_dict: StateTree) -> None:
    if any(".base_layer." in f".{name}" or ".lora_A." in name for name in state_dict):
        raise ConfigurationError(
            "These are a PEFT model's weights, which from_pretrained would open as a random model. Export to a .ckpt "
            "file, load that into your module, and call save_pretrained on its model, or on merge_and_unload()."
        )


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
    return {"dict": [["state_dict", {"dict": list(map(list, _under(weights, prefix).items()))}]]}


def _under(weights: dict[str, T], prefix: str) -> dict[str, T]:
    start = f"{plain_name(prefix.strip('.'))}.".removeprefix(".")
    if not (chosen := {name.removeprefix(start): each for name, each in weights.items() if name.startswith(start)}):
        depth = max(1, start.count("."))
        paths = [name.split(".")[:-1] for name in weights]
        known = sorted(
            {".".join(path[:n]) + "." for path in paths for n in range(1, depth + 2) if path},
            key=lambda each: (each.count("."), each),
        )
        there = f"These exist: {listed(known, 20, ', ')}" if known else "The weights have no prefix, if there are any."
        raise ConfigurationError(f"No weight's name begins with {printable(repr(start))}. {there}")
    return chosen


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
        memory = tensor.untyped_storage().data_ptr()
        weights[name] = tensor.clone().contiguous() if memory in seen else tensor.contiguous()
        seen.add(memory)
    return weights
