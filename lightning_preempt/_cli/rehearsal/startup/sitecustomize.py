"""Isolates Lightning as soon as a rehearsed script imports it, and so also finds a script without the callback."""

from __future__ import annotations  # The command may start any Python on its way.

import importlib.machinery
import importlib.util
import os
import sys
from types import ModuleType


class _Finder:
    """Finds Lightning as Python would, and adds to its loading."""

    def __init__(self) -> None:
        self._is_finding = False

    def find_spec(self, name: str, *_: object) -> importlib.machinery.ModuleSpec | None:
        if name not in ("lightning.pytorch", "pytorch_lightning") or self._is_finding:
            return None
        self._is_finding = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_finding = False
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_isolate(module: ModuleType) -> None:
                execute(module)
                from lightning_preempt._checks.plan import current_plan
                from lightning_preempt._lightning.isolation import isolate

                if plan := current_plan():
                    isolate(plan)

            spec.loader.exec_module = execute_and_isolate  # type: ignore[method-assign]
        return spec


def _run_the_one_that_we_hide() -> None:
    sys.path[:] = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
    if (spec := importlib.machinery.PathFinder.find_spec(__name__)) and spec.loader:
        sys.modules[__name__] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _Finder())
    _run_the_one_that_we_hide()
