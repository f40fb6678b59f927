"""A metric of torchmetrics as a plain object. It wraps its own methods, and holds a few of its library's functions."""

import sys
from typing import Any

_MODULE = "torchmetrics.metric"  # Only a script that has imported it has a metric.
_FUNCTIONS = ("jit_distributed_available", *(f"dim_zero_{each}" for each in ("sum", "mean", "max", "min", "cat")))
_WRAPPERS = ("update", "compute", "_update_signature")


def name_of_function(value: object) -> str | None:
    return next((name for name in _FUNCTIONS if function_named(name) is value), None)


def function_named(name: str) -> object:
    return getattr(sys.modules.get(_MODULE), name, None) if name in _FUNCTIONS else None


def classes() -> list[type]:
    found = [base] if (base := _base()) else []
    for cls in found:  # It grows.
        found += type.__subclasses__(cls)
    return found


def wrappers_of(cls: type) -> tuple[str, ...]:
    """The attributes that `wrap_methods` makes."""
    return _WRAPPERS if _base() in cls.__mro__ else ()


def wrap_methods(thing: Any) -> None:
    """Of a metric that was made without its `__init__`."""
    if wrappers_of(type(thing)) and "_update_signature" not in vars(thing):
        _base().__setstate__(thing, {})


def _base() -> Any:
    return getattr(sys.modules.get(_MODULE), "Metric", None)
