"""Fails any connection or name lookup that would leave this machine, before it is made.

The suite imports this, and puts its folder on PYTHONPATH so that every Python it starts does too.
"""

import ipaddress
import os
import socket
import sys

# Without these, the cloud clients look for credentials at a metadata address.
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    NO_GCE_CHECK="true",
    GCSFS_NO_TELEMETRY="1",
    GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT="false",
    FETCH_RAW_TOKEN_EXPIRY="false",
    RAY_USAGE_STATS_ENABLED="0",
    HF_HUB_OFFLINE="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    MLFLOW_DISABLE_TELEMETRY="true",
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
    LITDATA_DISABLE_VERSION_CHECK="1",
    GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo",
)
os.environ.setdefault("LIGHTNING_PREEMPT_NOTICES", "off")


class LeftLoopback(BaseException):
    """Not an Exception, so that no retry loop swallows it."""


def is_loopback(host):
    host = host.decode() if isinstance(host, bytes) else host
    try:
        return host in (None, "localhost") or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def guard(event, arguments):
    if event in ("socket.connect", "socket.sendto", "socket.sendmsg"):
        if isinstance(arguments[1], tuple) and not is_loopback(arguments[1][0]):
            raise LeftLoopback(f"{event} to {arguments[1]} would leave this machine")
    elif event in ("socket.getaddrinfo", "socket.gethostbyname", "socket.gethostbyaddr") and not is_loopback(
        arguments[0]
    ):
        raise LeftLoopback(f"{event} for {arguments[0]} would leave this machine")


sys.addaudithook(guard)
socket.getfqdn = lambda name="": "localhost"  # torchrun asks, and the answer could come from a name server.
