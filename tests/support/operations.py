"""Puts a hook before every storage operation on a folder."""

import itertools
from contextlib import contextmanager

from lightning_preempt._store.backends import Folder


@contextmanager
def before_each_operation(hook):
    """Calls `hook(number, tear)`. `tear()` does half of the operation, as a kill in the middle of it would."""
    numbers = itertools.count()
    originals = {name: getattr(Folder, name) for name in ("put", "get", "get_into", "list", "is_object", "delete")}

    def hooked(name, original):
        def operation(self, path, *arguments):
            def tear():
                if name == "put":
                    data = b"".join(arguments[0])
                    original(self, path, [data[: len(data) // 2]], arguments[1])

            hook(next(numbers), tear)
            return original(self, path, *arguments)

        return operation

    for name, original in originals.items():
        setattr(Folder, name, hooked(name, original))
    try:
        yield
    finally:
        for name, original in originals.items():
            setattr(Folder, name, original)
