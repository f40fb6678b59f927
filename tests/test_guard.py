"""The guard is tested by raising its audit events by hand, so that no socket is opened."""

import subprocess
import sys

import pytest

ELSEWHERE = "203.0.113.7"  # Reserved for documentation.


@pytest.mark.parametrize(
    "event",
    [
        ("socket.connect", None, (ELSEWHERE, 80)),
        ("socket.connect", None, ("2001:db8::1", 80, 0, 0)),
        ("socket.sendto", None, (ELSEWHERE, 53)),
        ("socket.getaddrinfo", "store.invalid", 443, 0, 0, 0),
    ],
)
def test_anything_but_loopback_is_refused(event):
    sys.audit("socket.connect", None, ("127.0.0.1", 80))
    with pytest.raises(BaseException, match="would leave this machine"):
        sys.audit(*event)


def test_subprocesses_are_guarded_too():
    code = f"import sys; sys.audit('socket.connect', None, ({ELSEWHERE!r}, 80))"
    assert "LeftLoopback" in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
