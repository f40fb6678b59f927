"""Eviction notices from the clouds' metadata services."""

import email.utils
import http.client
import json
import math
import time
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple

from lightning_preempt._log import log, printable

DMI = Path("/sys/class/dmi/id")
IMMINENT_SECONDS = 120.0  # For this long before the machine goes, we save without pause.
_MAX_REPLY_BYTES = 1 << 20


class Notice(NamedTuple):
    """An announcement that this machine may go."""

    what: str
    seconds_left: float  # Infinite where it is only a raised risk.


class _MetadataService:
    """A client for one cloud's metadata address."""

    def __init__(self, address: str, timeout: float) -> None:
        self._address = address
        self._timeout = timeout
        self.cached: str | None = None  # The machine's name on Azure, the session token on AWS.

    def ask(self, path: str, headers: Mapping[str, str], method: str = "GET") -> tuple[int, str]:
        # http.client, because it knows nothing of proxies or redirects.
        with closing(http.client.HTTPConnection(self._address, timeout=self._timeout)) as connection:
            connection.request(method, path, headers=dict(headers))
            reply = connection.getresponse()
            return reply.status, reply.read(_MAX_REPLY_BYTES).decode().strip()

    def read(self, path: str, headers: Mapping[str, str], method: str = "GET") -> str:
        status, text = self.ask(path, headers, method)
        if status != 200:
            raise ConnectionError(f"HTTP {status}")
        return text


def _azure(service: _MetadataService) -> Notice | None:
    """Never acknowledges an event, which would release it for every machine that it lists."""
    headers = {"Metadata": "true"}
    service.cached = service.cached or service.read(
        "/metadata/instance/compute/name?api-version=2021-02-01&format=text", headers
    )
    notices = []
    for event in json.loads(service.read("/metadata/scheduledevents?api-version=2020-07-01", headers))["Events"]:
        is_ours = service.cached.lower() in (name.lower().lstrip("_") for name in event["Resources"])
        if is_ours and event["EventType"] in ("Preempt", "Terminate", "Redeploy", "Reboot"):
            start = email.utils.parsedate_tz(event.get("NotBefore") or "")  # Empty once it has begun.
            seconds_left = email.utils.mktime_tz(start) - time.time() if start else 0.0
            notices.append(Notice(f"Azure has scheduled the event {event['EventType']}", seconds_left))
    return min(notices, key=lambda notice: notice.seconds_left, default=None)


def _gcp(service: _MetadataService) -> Notice | None:
    headers = {"Metadata-Flavor": "Google"}
    root = "/computeMetadata/v1/instance"
    if service.read(f"{root}/preempted", headers) == "TRUE":
        return Notice("Compute Engine is preempting this machine", 30)
    if service.read(f"{root}/maintenance-event", headers) == "TERMINATE_ON_HOST_MAINTENANCE":
        # A machine with a GPU gets an hour. Any other gets a minute, and loses no more than that after the first save.
        return Notice("Compute Engine will stop this machine for maintenance", 3600)
    return None


def _aws(service: _MetadataService) -> Notice | None:
    lifetime = {"X-aws-ec2-metadata-token-ttl-seconds": "21600"}
    for path, field, notice in [
        ("spot/instance-action", "action", Notice("EC2 is interrupting this spot instance", 120)),
        ("events/recommendations/rebalance", "noticeTime", Notice("EC2 recommends a rebalance", math.inf)),
    ]:
        service.cached = service.cached or service.read("/latest/api/token", lifetime, "PUT")
        status, text = service.ask(f"/latest/meta-data/{path}", {"X-aws-ec2-metadata-token": service.cached})
        if status == 200 and json.loads(text)[field]:
            return notice
        if status != 404:
            service.cached = None  # A 401 means that the token has expired.
            raise ConnectionError(f"HTTP {status}")
    return None


class Cloud(NamedTuple):
    """How to recognise one cloud, and how to ask it for notices."""

    evidence: tuple[str, str]  # A file under DMI, and what it holds on this cloud.
    address: str
    ask: Callable[[_MetadataService], Notice | None]
    period: float
    timeout: float
    notice_seconds: float


CLOUDS = {
    # Azure's first answer can take two minutes.
    "azure": Cloud(("chassis_asset_tag", "7783-7084-3265-9085-8269-3286-77"), "169.254.169.254", _azure, 1, 130, 30),
    "gcp": Cloud(("product_name", "Google Compute Engine"), "metadata.google.internal", _gcp, 1, 5, 30),
    "aws": Cloud(("sys_vendor", "Amazon EC2"), "169.254.169.254", _aws, 5, 5, 120),
}


def choose_cloud(notices: str) -> str | None:
    """With "auto", decides from local files alone."""
    if notices != "auto":
        return notices if notices in CLOUDS else None
    for name, cloud in CLOUDS.items():
        with suppress(OSError, ValueError):
            if (DMI / cloud.evidence[0]).read_text().strip() == cloud.evidence[1]:
                return name
    return None


class Poller:
    """Follows one cloud's notices. One `poll` runs at a time, on any thread, and alone writes the attributes."""

    def __init__(self, cloud: str) -> None:
        self.notice: Notice | None = None
        self.count = 0  # Of the notices so far.
        self.cloud = CLOUDS[cloud]
        self._name = cloud
        self._service = _MetadataService(self.cloud.address, self.cloud.timeout)
        self._due_at = math.inf
        self._failures = 0

    @property
    def is_imminent(self) -> bool:
        return time.monotonic() >= self._due_at - IMMINENT_SECONDS

    def poll(self) -> None:
        try:
            notice = self.cloud.ask(self._service)
        except Exception as error:
            self._failures += 1
            if self._failures == 5:
                cause = printable(repr(error)[:200])
                log.warning(f"Cannot read {self._name}'s eviction notices ({cause}). Regular saves go on.")
        else:
            self._failures = 0
            self._note(notice)

    def _note(self, notice: Notice | None) -> None:
        due_at = time.monotonic() + notice.seconds_left if notice else math.inf
        if notice and self.notice and notice.what == self.notice.what:
            self._due_at = min(self._due_at, due_at)
        else:
            self._due_at = due_at
            if notice:
                then = f", and as often as uploads allow in its last {IMMINENT_SECONDS:.0f} s" * (due_at < math.inf)
                log.warning(f"{notice.what}. Saving now{then}.")
                self.count += 1
        self.notice = notice
