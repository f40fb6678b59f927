"""Makes Python code wait for files that are on their way. A script may name them in any way, in any hook."""

import os
import pkgutil
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial, update_wrapper
from typing import Any

import fsspec.asyn

from lightning_preempt._patches import Patches
from lightning_preempt._store.threads import is_background

# Python 3.10 and 3.13 keep their own references to the functions, in the last two.
_HOLDERS = ("builtins:", "io:", "os:", "pathlib:_NormalAccessor.", "glob:_StringGlobber.")
_OF_FILES = ("open", "stat", "lstat", "access", "link", "rename", "replace", "remove", "unlink")
_OF_FOLDERS = ("listdir", "scandir")
_is_passing = ContextVar("is_passing", default=False)


def hold_access(entries: Collection[str], folders: Collection[str], wait: Callable[[], object]) -> Patches:
    """Until the result is closed, to use or look up anything named in `entries`, or to list a folder, calls `wait`.

    It goes by names alone, since a link may lead there and a needless wait does no harm.
    """
    names = set(entries)
    folder_names = set(map(os.path.basename, folders))
    process = os.getpid()

    def can_wait() -> bool:
        """The files come through our own threads, and through fsspec's."""
        carries_files = is_background() or threading.current_thread().name == "fsspecIO"
        return bool(names) and os.getpid() == process and not (carries_files or _is_passing.get())

    def before_request(sync: Callable[..., object], loop: object, request: object, *args: Any, **kwargs: Any) -> object:
        if getattr(request, "__name__", None) in ("_put", "_put_file") and can_wait():
            wait()
        return sync(loop, request, *args, **kwargs)

    def before(folder_names: Collection[str], path: object) -> None:
        if isinstance(path, str | bytes | os.PathLike) and can_wait():
            text = os.fsdecode(path)
            parts = os.path.normpath(os.getcwd() if folder_names and text == os.curdir else text).split(os.sep)
            if parts[-1] in folder_names or not names.isdisjoint(parts):
                wait()

    patches = Patches()
    patches.callback(names.clear)  # The script may have kept one of the functions.
    for holder in _HOLDERS:
        for name in (*_OF_FILES, *_OF_FOLDERS):
            with suppress(AttributeError):
                gated = _Gated(holder + name, partial(before, folder_names if name in _OF_FOLDERS else ()))
                patches.set(pkgutil.resolve_name(holder.removesuffix(".")), name, gated)
    patches.wrap(fsspec.asyn, "sync", before_request)
    return patches


@contextmanager
def without_waiting() -> Iterator[None]:
    """For this thread's look at the files that are here already."""
    token = _is_passing.set(True)
    try:
        yield
    finally:
        _is_passing.reset(token)


class _Gated:
    """Stands in for a built-in function. Like that, it binds to no object, pickles, and is found in `os.supports_*`."""

    def __init__(self, full_name: str, before: Callable[[object], None]) -> None:
        original = pkgutil.resolve_name(full_name)
        update_wrapper(self, original)
        self._original = original
        self._full_name = full_name
        self._before = before

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        for argument in (*args, *kwargs.values()) or [os.curdir]:
            self._before(argument)
        return self._original(*args, **kwargs)

    def __eq__(self, other: object) -> bool:
        return bool(self._original == other)

    def __hash__(self) -> int:
        return hash(self._original)

    def __reduce__(self) -> tuple[object, ...]:
        return pkgutil.resolve_name, (self._full_name,)
