"""Azurite, the GCS emulator and MinIO, on loopback."""

import base64
import os
import shutil
import socket
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import fsspec

from tests.support.waiting import wait_until

TOOLS = Path(__file__).parents[2] / ".tools"
BUCKET = "ckpt"
SECRET = base64.b64encode(b"a dummy secret for loopback only").decode()
SCHEMES = {"azure": "az", "gcs": "gs", "s3": "s3"}


class NotInstalled(Exception):
    pass


class Place(NamedTuple):
    url: str
    options: dict


@dataclass
class Server:
    kind: str
    port: int
    process: subprocess.Popen

    def place(self, folder, *, bucket=BUCKET, **changes):
        return Place(f"{SCHEMES[self.kind]}://{bucket}/{folder}", options(self.kind, **{"port": self.port, **changes}))

    def stop(self):
        self.process.kill()
        self.process.wait()


def options(kind, port, secret=SECRET):
    endpoint = f"http://127.0.0.1:{port}"
    if kind == "azure":
        parts = ["DefaultEndpointsProtocol=http", "AccountName=test", f"AccountKey={secret}"]
        return {"connection_string": ";".join([*parts, f"BlobEndpoint={endpoint}/test"])}
    if kind == "gcs":
        return {"token": "anon", "project": "test", "endpoint_url": endpoint}
    return {"key": "test", "secret": secret, "endpoint_url": endpoint}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def start(kind, folder):
    port = free_port()
    command, environment = _command(kind, port, folder)
    with open(folder / "server.log", "w") as log:
        process = subprocess.Popen(command, env={**os.environ, **environment}, stdout=log, stderr=log, cwd=folder)
    server = Server(kind, port, process)
    try:
        wait_until(lambda: _is_listening(port))
        wait_until(lambda: _has_bucket(server))
    except BaseException:
        server.stop()
        raise
    return server


def _command(kind, port, folder):
    if kind == "azure":
        flags = f"--blobHost 127.0.0.1 --blobPort {port} --silent --disableTelemetry --skipApiVersionCheck"
        program = _find("azurite-blob", TOOLS / "azurite/node_modules/.bin", "npm")
        return [program, *flags.split(), "--location", folder], {"AZURITE_ACCOUNTS": f"test:{SECRET}"}
    if kind == "gcs":
        flags = f"start -H 127.0.0.1 --port {port} --in-memory -q --default-bucket {BUCKET}"
        return [_find("gcp-storage-emulator", Path(sys.executable).parent, "pip"), *flags.split()], {}
    program = _find("minio", TOOLS / "minio/bin", "micromamba or conda")
    settings = {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off", "MINIO_ROOT_USER": "test", "MINIO_ROOT_PASSWORD": SECRET}
    return [program, "server", folder / "data", "--address", f"127.0.0.1:{port}"], settings


def _find(program, folder, installer):
    if found := shutil.which(program, path=f"{folder}{os.pathsep}{os.environ['PATH']}"):
        return found
    raise NotInstalled(f"{program} is not installed: `make test` needs {installer} for that")


def _is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def _has_bucket(server):
    if server.kind == "gcs":
        return True
    try:
        fsspec.filesystem(SCHEMES[server.kind], skip_instance_cache=True, **server.place("").options).mkdir(BUCKET)
    except FileExistsError:
        pass
    except OSError:
        return False
    return True
