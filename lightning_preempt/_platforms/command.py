"""The script that this process runs, and its arguments."""

import hashlib
import os
import re
import sys
from collections.abc import Callable, Iterator

from lightning_preempt._secrets import is_secret

_FIRST_FOLDER = os.getcwd()  # Hydra and others change it later.
_WORKER_OF_RAY = "ray/_private/workers/default_worker.py"
_OF_THE_MACHINE = re.compile(
    r"(^|[_.-])(workers|num_procs?|n_jobs|threads|cpus|gpus|devices?|pin_memory|prefetch_factor|world_size"
    r"|(local|global|node)[_-]rank|host|hostname|port|pid|verbose)$"
)
_UNIQUE_TEXT = re.compile(r"20\d\d-?\d\d-?\d\d[T_ /-]?\d\d[:_-]?\d\d|[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


def is_of_launch(name: str, value: object) -> bool:
    """Whether this setting says where and when the script runs, and not what it trains."""
    return bool(_OF_THE_MACHINE.search(name) or (isinstance(value, str) and _UNIQUE_TEXT.search(value)))


def key() -> str | None:
    """Such as `train-1f0c29ab`. A REPL has no script."""
    script = _script()
    if script is None:
        return None
    stem = re.sub(r"[^A-Za-z0-9_]+", "-", os.path.splitext(os.path.basename(script))[0]).strip("_-")[:64]
    return f"{stem or 'script'}-{_digest(is_secret)}"


def digest() -> str:
    """Without the arguments that differ between two attempts of one job, as the path of a mount may."""
    return _digest(lambda name, word: is_secret(name, word) or is_of_launch(name, word) or os.path.isabs(word))


def named_files() -> set[str]:
    """Such as a config."""
    return {os.path.realpath(word) for _, word in _arguments() if os.path.isfile(word)}


def _script() -> str | None:
    main = vars(sys.modules["__main__"])
    path = main.get("__file__") or main.get("__vsc_ipynb_file__") or os.environ.get("JPY_SESSION_NAME")
    if not path or path == "<stdin>":
        return None
    if main.get("__spec__"):
        return str(main["__spec__"].name).removesuffix(".__main__").replace(".", "-")
    # A checkout may lie elsewhere on the next machine.
    full = os.path.abspath(os.path.join(_FIRST_FOLDER, path))
    within = next((folder for folder in (_FIRST_FOLDER, os.getcwd()) if full.startswith(folder + os.sep)), None)
    return os.path.relpath(full, within) if within else full


def _arguments() -> Iterator[tuple[str, str]]:
    """Each word, with the option that it may be the value of. A notebook's and a Ray worker's are not the user's."""
    option = ""
    script = getattr(sys.modules["__main__"], "__file__", None)
    for word in sys.argv[1:] if script and not script.endswith(_WORKER_OF_RAY) else ():
        name, equals, value = word.partition("=")
        if equals and re.fullmatch(r"[\w.+~-]+", name):
            yield from (("", name), (name, value))
            option = ""
        else:
            yield "" if word.startswith("--") else option, word
            option = word if word.startswith("-") else ""


def _digest(is_left_out: Callable[[str, str], bool]) -> str:
    words = [word for name, word in _arguments() if not is_left_out(name, word)]
    return hashlib.sha256(ascii([_script(), words]).encode()).hexdigest()[:8]
