import json
from pathlib import Path

from lightning_preempt import list_checkpoints
from lightning_preempt._store.backends import Folder
from lightning_preempt._store.manifest import seal
from tests.support.processes import note
from tests.support.training import JOB


def folders(dirpath):
    """Newest first."""
    return [Path(found.url) for found in list_checkpoints(dirpath / JOB)]


def flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 4
    path.write_bytes(data)


def truncate(path):
    path.write_bytes(path.read_bytes()[:-1])


def empty(path):
    path.write_bytes(b"")


def make_newer(folder):
    (folder / "manifest.json").write_bytes(seal(json.dumps({"format": 99}).encode()))


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_only_a_refusal_was_noted(folder, before):
    now = contents(folder)
    (added,) = now.keys() - before.keys()
    assert added.match("_attempts/failure-*.json")
    assert json.loads(now.pop(added))["outcome"] == "refused"
    assert now == before


def note_reads():
    read = Folder._read_into
    Folder._read_into = lambda self, path, into: (note("read", path.rpartition("/")[2]), read(self, path, into))[1]
