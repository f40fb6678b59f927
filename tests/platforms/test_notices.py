"""Eviction notices, against a loopback server that follows each cloud's protocol."""

import email.utils
import json
import os
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

from lightning_preempt import PreemptCheckpoint
from lightning_preempt._platforms import notices
from lightning_preempt._platforms.monitor import PreemptionLevel, PreemptionMonitor
from tests.support.internals import has_had_notice, settle
from tests.support.training import At, Script, loader, steps
from tests.support.waiting import wait_until


class Metadata(BaseHTTPRequestHandler):
    def answer(self):
        server, path = self.server, self.path.partition("?")[0]
        server.requests.append((self.command, path))
        event = server.event_file.read_text()
        if event == "silent":
            server.closing.wait()
        status, body = (200, "<html>") if event == "garbled" else self.reply(path, event)
        self.send_response(status)
        self.end_headers()
        self.wfile.write(body.encode())

    do_GET = do_PUT = do_POST = answer

    def reply(self, path, event):
        if path.startswith("/metadata/"):
            if self.headers["Metadata"] != "true" or "api-version=" not in self.path:
                return 400, ""
            if path.endswith("/compute/name"):
                return 200, "vm_1"
            events = [self.azure_event(*each.split()) for each in event.split(",") if each]
            return 200, json.dumps({"DocumentIncarnation": 1, "Events": events})
        if path.startswith("/computeMetadata/"):
            if self.headers["Metadata-Flavor"] != "Google":
                return 403, ""
            if path.endswith("/preempted"):
                return 200, "TRUE" if event == "preempted" else "FALSE"
            return 200, event if "MAINTENANCE" in event else "NONE"
        if path == "/latest/api/token":
            is_right = self.command == "PUT" and self.headers["X-aws-ec2-metadata-token-ttl-seconds"]
            return (200, f"token for {event}.") if is_right else (400, "")
        if self.headers["X-aws-ec2-metadata-token"] != f"token for {event}.":  # Each event expires the token.
            return 401, ""
        if event and path.endswith(event):
            return 200, json.dumps({"action": "terminate"} if event == "instance-action" else {"noticeTime": "soon"})
        return 404, ""

    def azure_event(self, kind, machine="vm_1", seconds=None):
        start = email.utils.formatdate(time.time() + int(seconds), usegmt=True) if seconds else ""
        return {"EventId": "1", "EventType": kind, "Resources": [machine], "NotBefore": start}

    def log_message(self, *_):
        pass


@pytest.fixture
def service(tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Metadata)
    server.requests, server.event_file, server.closing = [], tmp_path / "event", threading.Event()
    server.handle_error = lambda *_: None
    server.event_file.touch()
    here = {"address": f"127.0.0.1:{server.server_port}", "period": 0.01}
    for name, cloud in notices.CLOUDS.items():
        monkeypatch.setitem(notices.CLOUDS, name, cloud._replace(**here))
    monkeypatch.setattr(notices, "DMI", tmp_path)
    monkeypatch.setenv("http_proxy", "http://127.0.0.1:1")
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.closing.set()
    server.shutdown()
    server.server_close()


@pytest.mark.parametrize(
    ("cloud", "event", "is_imminent"),
    [
        ("azure", "Preempt", True),
        ("azure", "Redeploy vm_1 100", True),
        ("azure", "Reboot vm_1 900", False),
        ("azure", "Reboot vm_1 900,Preempt vm_1 30", True),
        ("azure", "Freeze", None),
        ("azure", "Preempt vm_2", None),
        ("gcp", "preempted", True),
        ("gcp", "TERMINATE_ON_HOST_MAINTENANCE", False),
        ("gcp", "MIGRATE_ON_HOST_MAINTENANCE", None),
        ("aws", "instance-action", True),
        ("aws", "rebalance", False),
        *((cloud, "garbled", None) for cloud in ("azure", "gcp", "aws")),
    ],
)
def test_protocol(service, cloud, event, is_imminent):
    poller = notices.Poller(cloud)
    poller.poll()
    assert service.requests
    assert poller.notice is None
    service.event_file.write_text(event)
    for _ in range(3):
        poller.poll()
    assert (poller.notice and poller.is_imminent) == is_imminent
    assert poller.count == (is_imminent is not None)
    assert "POST" not in dict(service.requests)


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize(("event", "saved"), [("instance-action", [12, 11, 10, 9]), ("rebalance", [12, 9])])
def test_notice_saves_at_once_and_training_goes_on(service, tmp_path, event, saved, ranks, slow_steps):
    def announce(trainer):
        service.event_file.write_text(event)
        wait_until(lambda: has_had_notice(trainer))

    patient = [At(step, settle, rank=None) for step in range(10, 13)]
    script = Script(train=lambda: loader(16 * ranks), val=None, ranks=ranks)
    run = script.launch(tmp_path, At(9, announce), *patient, notices="aws", every_n_train_steps=99, keep_last=9).ok()
    assert steps(tmp_path) == saved
    assert run.output.count("Saving now") == 1
    assert run["result"] == script.result()


@pytest.mark.parametrize("event", ["silent", "garbled"])
def test_broken_service_does_not_disturb_training(service, tmp_path, event):
    service.event_file.write_text(event)
    assert Script().launch(tmp_path, notices="azure").ok()["result"] == Script().result()
    assert service.requests


@pytest.mark.parametrize("cloud", [None, "azure", "gcp", "aws"])
def test_polling_needs_local_evidence(service, tmp_path, cloud):
    (tmp_path / "sys_vendor").write_text("QEMU\n")
    if cloud:
        file, text = notices.CLOUDS[cloud].evidence
        (tmp_path / file).write_text(f"{text}\n")
    assert notices.choose_cloud("auto") == cloud
    Script().launch(tmp_path, job_id="off").ok()
    assert not service.requests
    Script().launch(tmp_path, notices="auto").ok()
    assert bool(service.requests) == bool(cloud)


def test_default_comes_from_the_environment(monkeypatch):
    assert os.environ["LIGHTNING_PREEMPT_NOTICES"] == PreemptCheckpoint("/runs")._settings.notices == "off"
    monkeypatch.delenv("LIGHTNING_PREEMPT_NOTICES")
    assert PreemptCheckpoint("/runs")._settings.notices == "auto"


def test_an_hours_notice_becomes_urgent_only_near_its_end(service, monkeypatch):
    service.event_file.write_text("TERMINATE_ON_HOST_MAINTENANCE")
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(notices, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monitor, levels = PreemptionMonitor("gcp"), []
    monitor.poller.poll()
    assert monitor.level()
    monitor.note_save()
    for clock.now in (1, 3400, 3500):
        monitor.poller.poll()
        levels.append(monitor.level())
    assert levels == [PreemptionLevel.NONE, PreemptionLevel.NONE, PreemptionLevel.SAVE]
