"""Real SIGKILLs at random instants, with the cloud stores behind a link that drops and refuses requests."""

import itertools
import random
import signal
import time
from contextlib import ExitStack

import pytest

from tests.support import marks
from tests.support.internals import Job, Store, plan
from tests.support.link import Link
from tests.support.training import Model, Script, loader
from tests.support.waiting import wait_until

KILLS = 34 if marks.IS_SOAK else 3


@pytest.mark.timeout(3000)
@pytest.mark.parametrize(
    ("kind", "ranks"),
    [
        ("folder", 2),
        ("azure", 1),
        ("s3", 1),
        pytest.param("folder", 1, marks=marks.soak),
        pytest.param("azure", 2, marks=marks.soak),
        pytest.param("s3", 2, marks=marks.soak),
    ],
)
def test_every_job_ends_with_the_undisturbed_bits(kind, ranks, open_place, start_server, monkeypatch):
    monkeypatch.setattr(plan, "SHARD_BYTES", 32 << 10)
    script = Script(
        lambda: Model(1024), lambda: loader(32 * ranks), trainer={"max_epochs": 8 if marks.IS_SOAK else 3}, ranks=ranks
    )
    result, place, chance = script.result(), open_place(kind), random.Random(f"{kind} {ranks}")
    kills = in_upload = 0
    with ExitStack() as cleanup:
        options, link = {}, None
        if kind != "folder":
            link = cleanup.enter_context(Link(start_server(kind).port, fault="any", odds=0.01))
            options = start_server(kind).place("", port=link.port).options
        for job_id in itertools.count():
            job = Job(Store.open(f"{place.url}/{job_id}", place.options))
            while True:
                history = job.history()
                committed = history.committed[0].step if history.committed else 0
                run = script.launch(place.url, job_id=job_id, storage_options=options)
                if kills < KILLS:
                    if chance.random() < 0.8:  # Otherwise, the kill falls in the start or the restore.
                        wait_until(lambda run=run: len(run.events()) > 1 or any(code is not None for code in run.codes))
                    time.sleep(chance.uniform(0, 0.3))
                    run.kill()
                run.wait(600)
                assert "damaged" not in run.output
                assert dict(run.events()).get("start", committed) >= committed
                if run.codes == [0] * ranks:
                    break
                assert -signal.SIGKILL in run.codes, run.output
                history = job.history()
                kills, in_upload = (
                    kills + 1,
                    in_upload + (max(history.files, default=None) not in [*history.committed, None]),
                )
            assert run["result"] == result
            if kills >= KILLS:
                break
    jobs, faults = job_id + 1, link.faults_dealt if link else 0
    print(f"{kind}, {ranks} ranks: {kills} kills, {in_upload} in a save, {faults} link faults, {jobs} jobs")
