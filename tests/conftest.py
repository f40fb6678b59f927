import importlib
import os
import uuid
from contextlib import suppress
from pathlib import Path

import pytest

from tests.support.guard import sitecustomize  # Before any cloud client is imported.

import torch  # isort: skip

# A fit imports these as it goes. Paying once keeps the forks quick.
import omegaconf  # isort: skip  # noqa: F401
import torch._dynamo  # isort: skip

from lightning_preempt import PreemptCheckpoint  # noqa: F401
from lightning_preempt._platforms import job_ids
from tests.support import servers
from tests.support.internals import set_limits

for client in ("adlfs", "gcsfs", "s3fs"):  # So do Lightning's loggers, with whichever of these are installed.
    with suppress(ImportError):
        importlib.import_module(client)

torch.set_num_threads(1)
os.environ["LIGHTNING_PREEMPT_NOTICES"] = "off"
os.environ["PYTHONPATH"] = os.pathsep.join(
    [
        str(Path(sitecustomize.__file__).parent),
        *filter(None, [os.environ.get("PYTHONPATH")]),
        str(Path(__file__).parents[1]),
    ]
)
for variable in list(os.environ):
    keys = {job_ids.VARIABLE, "LIGHTNING_PREEMPT_DIRPATH", *(platform.key for platform in job_ids._PLATFORMS)}
    if variable in keys or variable.startswith(("AZURE_", "SLURM_", "KUBERNETES_", "MODAL_")):
        del os.environ[variable]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    # A fork costs more as this process grows, so the tests that fork most go first.
    items.sort(key=lambda item: item.path.parent.name not in ("state", "lightning"))
    for item in items:
        given = getattr(item, "callspec", None) and item.callspec.params.values()
        if "start_server" in item.fixturenames and not any(str(value) in ("folder", "memory") for value in given or ()):
            item.add_marker(pytest.mark.server)  # `make test-quick` leaves these out.


@pytest.fixture(scope="session")
def start_server(tmp_path_factory):
    running = {}

    def start(kind):
        if kind not in running:
            try:
                running[kind] = servers.start(kind, tmp_path_factory.mktemp(kind))
            except servers.NotInstalled as error:
                (pytest.fail if os.environ.get("CI") else pytest.skip)(str(error))
        return running[kind]

    yield start
    for server in running.values():
        server.stop()


@pytest.fixture
def open_place(start_server, tmp_path):
    """Gives an unused URL on a kind of store, and its storage_options."""

    def open_place(kind):
        if kind == "folder":
            return servers.Place(str(tmp_path / "store"), {})
        if kind == "memory":
            return servers.Place(f"memory://{uuid.uuid4().hex}", {})
        return start_server(kind).place(uuid.uuid4().hex)

    return open_place


@pytest.fixture(params=["folder", "azure", "gcs", "s3"])
def place(request, open_place):
    return open_place(request.param)


@pytest.fixture
def impatient(monkeypatch):
    from lightning_preempt._store import store

    for name in ("DEFAULT_RETRIES", "FEW_RETRIES"):
        monkeypatch.setattr(store, name, store.RetryPolicy(seconds=2, tries=3, first_pause=0.001))


@pytest.fixture
def slow_steps(monkeypatch):
    """The ranks then meet at every step, so a test can name the step at which they act on one rank's news."""
    set_limits(monkeypatch, SLOW_STEP_SECONDS=0.0)
