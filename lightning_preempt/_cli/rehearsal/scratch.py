"""The rehearsal's own folder and store, and the environment that confines a launch to them."""

import os
import pickle
import secrets
import shlex
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import click

from lightning_preempt._checks.plan import CREDENTIALS, VARIABLE, Plan
from lightning_preempt._cli.rehearsal import interrupts
from lightning_preempt._errors import PreemptError, StoreError
from lightning_preempt._log import printable
from lightning_preempt._platforms import job_ids
from lightning_preempt._store import urls
from lightning_preempt._store.clients import require_driver
from lightning_preempt._store.store import PARALLEL_REQUESTS, Store
from lightning_preempt._store.threads import in_parallel

# Lightning, submitit and scripts all requeue through this program.
_SCONTROL = """#!/bin/sh
for word; do case "$word" in requeue*) exit 0;; esac; done
exec {} "$@"
"""


class Scratch(NamedTuple):
    """Where one rehearsal keeps everything."""

    name: str
    folder: Path
    store: str

    def environment(self, plan: Plan) -> dict[str, str]:
        def ahead_of(variable: str, folder: Path) -> str:
            return os.pathsep.join(filter(None, [str(folder), os.environ.get(variable)]))

        return {
            **os.environ,
            VARIABLE: plan.folder,
            job_ids.VARIABLE: self.name,
            "PATH": ahead_of("PATH", self.folder / "bin"),
            "PYTHONPATH": ahead_of("PYTHONPATH", Path(__file__).with_name("startup")),
            "PYTHONUNBUFFERED": "1",
            "PET_LOG_DIR": plan.folder,  # Where torchrun leaves a folder.
            "TMPDIR": str(plan.temporary),
            "WANDB_MODE": "disabled",
        }


@contextmanager
def open_scratch(store: str | None) -> Iterator[Scratch]:
    """All of it is gone afterwards, also after Ctrl+C, SIGTERM or a hangup."""
    root = None if store is None else urls.normalize(store, "--store")
    name = f"rehearsal-{secrets.token_hex(4)}"
    with interrupts.as_keyboard_interrupts(), ExitStack() as cleanup:
        # A short name, since the path of a socket in it is limited to about 100 bytes.
        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="lp-"))).resolve()
        scratch = Scratch(name, folder, f"{root}/{name}" if root else str(folder / "store"))
        _guard_scontrol(folder / "bin")
        if urls.scheme_of(scratch.store):
            require_driver(scratch.store)
            os.mkfifo(pipe := folder / CREDENTIALS)
            cleanup.callback(os.close, reader := os.open(pipe, os.O_RDWR | os.O_NONBLOCK))
            cleanup.callback(_empty_bucket, scratch.store, reader)
        else:
            _make_folder(Path(scratch.store), cleanup)
        try:
            yield scratch
        finally:
            with interrupts.deferred():
                cleanup.close()


def _guard_scontrol(folder: Path) -> None:
    if real := shutil.which("scontrol"):
        folder.mkdir()
        (folder / "scontrol").write_text(_SCONTROL.format(shlex.quote(os.path.abspath(real))))
        (folder / "scontrol").chmod(0o700)


def _make_folder(folder: Path, cleanup: ExitStack) -> None:
    for parent in reversed(folder.parents):
        if not parent.exists():
            cleanup.callback(Store.open(str(parent)).delete_if_empty)
    try:
        folder.mkdir(parents=True)
    except OSError as error:
        raise StoreError(printable(f"Cannot make {folder}: {error.strerror}. Choose another --store.")) from None
    cleanup.callback(shutil.rmtree, folder, ignore_errors=True)


def _empty_bucket(url: str, credentials: int) -> None:
    options: dict[str, object] = {}
    with suppress(Exception):
        options, variables = pickle.loads(os.read(credentials, 1 << 20))
        os.environ.update(variables)
    try:
        store = Store.open(url, options).with_few_retries()
        in_parallel(store.delete, list(store.list()), PARALLEL_REQUESTS)
    except PreemptError as error:
        click.echo(f"Warning: {error} If {printable(url)} exists, delete it by hand.", err=True)
