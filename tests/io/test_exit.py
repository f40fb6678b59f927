"""A real interpreter that exits while a save is under way."""

import subprocess
import sys

import pytest

from lightning_preempt import load_checkpoint
from tests.support.marks import launchers


@pytest.mark.parametrize("kind", ["s3", *(pytest.param(kind, marks=launchers) for kind in ("folder", "azure", "gcs"))])
def test_save_in_flight_is_finished_at_exit(kind, open_place):
    place = open_place(kind)
    code = f"ShardedCheckpointIO(storage_options={place.options!r}).save_checkpoint({{'a': 1}}, {place.url!r})"
    by_name = code.replace("127.0.0.1", "localhost") if place.url.startswith("s3") else code  # Needs an executor.
    subprocess.run([sys.executable, "-c", f"from lightning_preempt import ShardedCheckpointIO; {by_name}"], check=True)
    assert load_checkpoint(place.url, storage_options=place.options) == {"a": 1}
