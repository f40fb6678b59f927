"""A store that is busy is waited for by time, and a client that fails in itself is not."""

import threading
import time

import pytest
from botocore.exceptions import ClientError, NoCredentialsError

from lightning_preempt._errors import RequestError
from lightning_preempt._store import buckets
from lightning_preempt._store.failures import Failure, classify
from lightning_preempt._store.store import Store
from lightning_preempt._store.throttle import Throttle
from tests.support.internals import Folder
from tests.support.link import Link
from tests.support.processes import note
from tests.support.training import Script, steps

CLOUDS = ["azure", "gcs", "s3"]


@pytest.mark.core
@pytest.mark.parametrize("kind", CLOUDS)
def test_busy_store_is_tried_beyond_any_count_and_at_the_pace_that_it_asks_for(kind, start_server):
    server, pauses = start_server(kind), []

    def sleep(seconds):
        pauses.append(seconds)
        link.fault = "503" if len(pauses) < 12 else None

    with Link(server.port, fault="503") as link:
        link.headers = "Retry-After: 17\r\n"
        store = Store.open(*server.place("busy", port=link.port)).reporting_retries(lambda: None, sleep)
        store.put("x", b"1")
        assert store.get("x") == b"1"
    assert pauses == [17] * 12
    assert store.throttle.limit < 4


def test_refusals_halve_the_requests_at_once_and_successes_bring_them_back():
    throttle, sent_at = Throttle(), time.monotonic()
    turns = [throttle.turn(0) for _ in range(8)]
    for turn in turns:
        turn.__enter__()
    throttle.note_busy(sent_at)
    throttle.note_busy(sent_at)  # Refused together.
    assert throttle.limit == 4
    has_gone = threading.Event()
    waiting = threading.Thread(target=lambda: (throttle.turn(60).__enter__(), has_gone.set()))
    waiting.start()
    assert not has_gone.wait(0.05)
    for turn in turns:
        turn.__exit__(None, None, None)
    assert has_gone.wait(60)
    for _ in range(600):
        with throttle.turn(0):
            pass
    assert throttle.limit == float("inf")


@pytest.mark.core
@pytest.mark.parametrize("kind", ["azure", "s3"])  # The GCS emulator gives all in one page.
def test_page_that_is_refused_is_the_only_one_asked_for_again(kind, open_place, monkeypatch):
    store = Store.open(*open_place(kind)).reporting_retries(lambda: None, lambda _: None)
    for number in range(7):
        store.put(f"folder{number}/x", b"1")
    tokens, fetch = [], buckets.Bucket.list

    def flaky(self, path, token, *arguments):
        tokens.append(token)
        if len(tokens) == 3:
            raise OSError("SlowDown")
        return fetch(self, path, token, *arguments)

    monkeypatch.setattr(buckets, "PAGE_ENTRIES", 2)
    monkeypatch.setattr(buckets.Bucket, "list", flaky)
    assert sorted(store.list()) == [f"folder{number}/x" for number in range(7)]
    assert [tokens.count(token) for token in dict.fromkeys(tokens)] == [1, 1, 2, 1]
    assert store.folders() == [f"folder{number}" for number in range(7)]


def client_error(status, operation):
    return ClientError({"Error": {"Code": str(status)}, "ResponseMetadata": {"HTTPStatusCode": status}}, operation)


@pytest.mark.parametrize(
    ("error", "failure"),
    [
        (TypeError("unexpected keyword argument"), Failure.BUG),
        (KeyError("Contents"), Failure.BUG),
        (ConnectionResetError(), Failure.TRANSIENT),
        (client_error(503, "PutObject"), Failure.BUSY),
        (client_error(400, "HeadObject"), Failure.DENIED),  # An expired token, so the client is made anew.
        (NoCredentialsError(), Failure.NO_CREDENTIALS),
    ],
)
def test_kinds_of_failure(error, failure):
    assert classify(error) is failure


def test_credentials_that_cannot_be_fetched_are_asked_for_again(tmp_path, monkeypatch):
    errors, put = [NoCredentialsError()] * 2, Folder.put

    def throttled(*arguments):
        if errors:
            raise errors.pop()
        return put(*arguments)

    monkeypatch.setattr(Folder, "put", throttled)
    Store.open(str(tmp_path)).reporting_retries(lambda: None, lambda _: None).put("x", b"1")
    assert (tmp_path / "x").read_bytes() == b"1"


def test_upload_that_waits_for_hung_ones_runs_out_of_time(open_place):
    store = Store.open(*open_place("gcs"))
    store.backend._copying_uploads = threading.Semaphore(0)
    with pytest.raises(TimeoutError):
        store.backend.put(f"{store.url}/x", [bytes(2 << 20)], 0.01)
    assert store.answers(30)


def test_programming_error_stops_the_job_and_is_no_outage(tmp_path, monkeypatch, impatient):
    write = Folder._write

    def broken(self, path, chunks):
        if path.endswith("safetensors"):
            raise TypeError("put() got an unexpected keyword argument")
        write(self, path, chunks)

    monkeypatch.setattr(Folder, "_write", broken)
    run = Script().launch(tmp_path, max_outage=None).ends_with(1)
    assert "That is no outage" in run.output
    assert "result" not in run
    with pytest.raises(RequestError):
        Store.open(str(tmp_path)).with_patience(None).put("x.safetensors")


def test_store_that_is_away_at_the_start_is_waited_for_up_to_max_outage(tmp_path, monkeypatch, impatient):
    failures, put = [ConnectionResetError()] * 9, Folder.put

    def away(*arguments):
        if failures:
            raise failures.pop()
        return put(*arguments)

    monkeypatch.setattr(Folder, "put", away)
    Script().launch(tmp_path, max_outage="1ms").refused("No training was done")
    assert "Waiting for it" in Script().launch(tmp_path).ok().output
    assert steps(tmp_path)[0] == 12


def test_a_save_lists_no_more_as_the_job_grows(tmp_path):
    listing = Folder.list

    def noted(self, path, *arguments):
        page = listing(self, path, *arguments)
        note("listed", len(page.entries))
        return page

    script = Script(val=None, trainer={"max_epochs": 10})
    run = script.launch(tmp_path, keep_every_n_steps=1, before=lambda: setattr(Folder, "list", noted)).ok()
    events = run.events()
    middle = events[events.index(("batch 4.0", run["batch 4.0"])) : events.index(("batch 9.0", run["batch 9.0"]))]
    assert len(steps(tmp_path)) == 40
    assert {size for key, size in middle if key == "listed"} == {1}  # The label of this attempt.
