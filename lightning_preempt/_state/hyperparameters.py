"""Keeps the secrets among a script's hyperparameters out of the store."""

import copy
from collections.abc import Iterator
from typing import Any

import torch

from lightning_preempt._io.keys import StateTree
from lightning_preempt._secrets import PLACEHOLDER, holds_secret
from lightning_preempt._values.objects import attributes_of, build, plain_base
from lightning_preempt._values.types import Kind, kind_of
from lightning_preempt._values.walk import Members, Path, members, walk

KEYS = ("hyper_parameters", "datamodule_hyper_parameters")
_MAX_DEPTH = 10
_MAX_WIDTH = 1000


def secrets_in(hyperparameters: StateTree) -> dict[Path, str]:
    """Of a checkpoint, or of any dict with those keys."""
    return {path: text for path, text in _texts(hyperparameters) if holds_secret(spelled(path), text)}


def hide_secrets(checkpoint: StateTree) -> None:
    """The script's own objects stay as they are."""
    for path in secrets_in(checkpoint):
        checkpoint[path[0]] = _with(checkpoint[path[0]], path[1:], PLACEHOLDER)


def fill_in_secrets(checkpoint: StateTree, live: StateTree) -> None:
    """For the script's load hooks."""
    secrets = secrets_in(live)
    for path, text in list(_texts(checkpoint)):
        if text == PLACEHOLDER and path in secrets:
            checkpoint[path[0]] = _with(checkpoint[path[0]], path[1:], secrets[path])


def spelled(path: Path) -> str:
    return "".join(f"[{key}]" if type(key) is int else f".{key}" for key in path[1:]).removeprefix(".")


def _texts(tree: StateTree) -> Iterator[tuple[Path, str]]:
    seen = set()

    def enter(path: Path, value: Any, kind: Kind) -> Members:
        if len(path) > _MAX_DEPTH or (id(value), path[-1:]) in seen or isinstance(value, torch.nn.Module | set):
            return ()
        seen.add((id(value), path[-1:]))
        if _is_omegaconf(value):
            from omegaconf import OmegaConf

            value = OmegaConf.to_container(value, resolve=False)
            kind = kind_of(value)
        return members(value, kind, _MAX_WIDTH)

    found = walk({key: tree[key] for key in KEYS if key in tree}, enter)
    return ((path, value) for path, value, _ in found if isinstance(value, str) and not value.startswith("${"))


def _with(holder: Any, path: Path, text: str) -> object:
    """A copy of `holder` that has `text` at `path`."""
    if not path:
        return text
    if _is_omegaconf(holder):
        from omegaconf import OmegaConf, flag_override

        holder = copy.deepcopy(holder)
        with flag_override(holder, "readonly", False):
            OmegaConf.update(holder, ".".join(map(str, path)), text)
        return holder
    kind = kind_of(holder)
    within = dict(members(holder, kind))
    within[path[0]] = _with(within[path[0]], path[1:], text)
    if not plain_base(type(holder)):
        return text  # It cannot be copied, so it goes as a whole.
    if kind is Kind.OBJECT:
        return build(type(holder), None, within)
    contents = [part for item in within.items() for part in item] if kind is Kind.MAPPING else list(within.values())
    return build(type(holder), contents, attributes_of(holder))


def _is_omegaconf(value: object) -> bool:
    return type(value).__name__ in ("DictConfig", "ListConfig")
