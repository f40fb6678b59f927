"""OmegaConf's configs as plain data, and back. The package is optional."""

import importlib
import re
import sys
from contextlib import suppress
from typing import Any

from torch.utils._pytree import tree_map_only

_RESOLVER = re.compile(r"\$\{(?=[^}]*:)")


def as_data(config: Any) -> object:
    """Fills in what a part of a config takes from the rest. No resolver is run, as one may read a secret."""
    omegaconf = sys.modules["omegaconf"]
    to_container = omegaconf.OmegaConf.to_container
    root = config._get_root()
    if root is not config:
        with suppress(omegaconf.errors.OmegaConfBaseException):
            escaped = tree_map_only(str, lambda text: _RESOLVER.sub(r"\\${", text), to_container(root, resolve=False))
            whole = omegaconf.OmegaConf.create(escaped, flags={"allow_objects": True})
            if omegaconf.OmegaConf.is_config(part := omegaconf.OmegaConf.select(whole, config._get_full_key(None))):
                return to_container(part, resolve=True)
    return to_container(config, resolve=False)


def from_data(data: object) -> object:
    try:
        omegaconf = importlib.import_module("omegaconf")
    except ImportError:
        return data
    return omegaconf.OmegaConf.create(data, flags={"allow_objects": True})


def is_config_class(cls: type) -> bool:
    return cls.__module__.startswith("omegaconf.") and cls.__name__ in ("DictConfig", "ListConfig")


def config_class(name: str) -> object:
    try:
        omegaconf = importlib.import_module("omegaconf")
    except ImportError:
        return list if name == "ListConfig" else dict
    return omegaconf.ListConfig if name == "ListConfig" else omegaconf.DictConfig
