"""From a bucket, the load begins behind the script's own set-up."""

import threading
from functools import partial

import lightning as L
import pytest

from lightning_preempt._io import host_memory
from lightning_preempt._store.buckets import Bucket
from tests.support.processes import note
from tests.support.training import Script, kill_at, loader
from tests.support.waiting import wait_until
from tests.test_fine_tune import Adapted

pytestmark = pytest.mark.server


class SlowData(L.LightningDataModule):
    def __init__(self, has_read):
        super().__init__()
        self.wait = lambda: wait_until(has_read)

    def setup(self, stage):
        self.wait()
        note("set up")

    def train_dataloader(self):
        return loader()


def watch_reads(has_begun):
    def get_into(self, path, *rest):
        size = read(self, path, *rest)
        if path.endswith(".safetensors"):
            note("read", path.rpartition("/")[2])
            has_begun.set()
        return size

    read = Bucket.get_into
    Bucket.get_into = get_into


@pytest.mark.parametrize(("ranks", "is_reclaimed"), [(1, False), (2, False), (1, True)])
def test_shards_are_read_during_setup_and_only_once(start_server, tmp_path, ranks, is_reclaimed):
    def before():
        watch_reads(has_begun)
        if is_reclaimed:
            host_memory.make_reclaimable = lambda memory: memory.fill(0)

    place, has_begun = start_server("s3").place(tmp_path.name), threading.Event()
    options = {"storage_options": place.options, "every_n_train_steps": 2}
    calm = Script(Adapted, datamodule=partial(SlowData, lambda: True), ranks=ranks)
    calm.launch(place.url, kill_at(3), **options).killed()
    slow = Script(Adapted, datamodule=partial(SlowData, lambda: has_begun.is_set()), ranks=ranks)
    resumed = slow.launch(place.url, before=before, **options).ok()
    assert (resumed["start"], resumed["result"]) == (2, calm.result())
    assert resumed.events()[0][0] == "read"
    read = [name for rank in range(ranks) for key, name in resumed.events(rank) if key == "read"]
    assert (len(read) > len(set(read))) == is_reclaimed
    assert ranks > 1 or not any("frozen" in name for name in read)


def test_memory_is_really_given_to_the_kernel_to_reclaim():
    def lazily_free():
        with open("/proc/self/smaps_rollup") as table:
            return next(int(line.split()[1]) << 10 for line in table if line.startswith("LazyFree"))

    before, memory = lazily_free(), host_memory.allocate(16 << 20)
    memory.fill(1)
    host_memory.make_reclaimable(memory)
    assert lazily_free() - before > 8 << 20
