"""The store fails in mid-run, or a second attempt turns up."""

import errno
import os
import time

import pytest

from tests.support.attempts import save, start_attempt
from tests.support.damage import contents, folders
from tests.support.internals import Folder, manager_of, settle
from tests.support.link import Link
from tests.support.processes import Launch, note
from tests.support.training import At, Script, kill_at, loader, steps
from tests.support.waiting import wait_until

SCRIPT = Script(val=None)
pytestmark = pytest.mark.usefixtures("impatient")


def disk_fills(step, rank=0):
    def fill(trainer):
        def write(self, path, chunks):
            raise OSError(errno.ENOSPC, "No space left on device")

        settle(trainer)
        fill.write, Folder._write = Folder._write, write

    def free(trainer):
        settle(trainer)
        Folder._write = fill.write

    return At(step, fill, rank=rank), lambda step: At(step, free, rank=rank)


def settle_around(step):
    """While the store counts as failing, training waits for no rank's save, and so might leave out this step's."""
    return [At(each, settle, rank=None) for each in (step - 1, step + 1)]


@pytest.mark.parametrize("kind", ["azure", "s3"])
@pytest.mark.parametrize("fault", ["503", "429", "403", "reset", "silent"])
def test_training_goes_on_and_saving_resumes(kind, fault, start_server, open_place):
    server, place = start_server(kind), open_place(kind)

    def main():
        link = Link(server.port)

        def set_fault(value):
            return lambda trainer: (settle(trainer), setattr(link, "fault", value))

        outage = [At(4, set_fault(fault)), At(9, set_fault(None)), At(10, settle)]
        options = server.place("", port=link.port).options
        SCRIPT.main(place.url, *outage, storage_options=options, every_n_train_steps=3, keep_last=9)

    run = Launch(main).ok()
    assert "The save at step 6 failed" in run.output
    assert "Saving works again: step 9" in run.output
    assert steps(place.url, storage_options=place.options) == [12, 9, 3]
    assert run["result"] == SCRIPT.result()


def test_training_does_not_wait_for_a_failing_store(tmp_path):
    def hang_after_one_error(trainer):
        def write(self, path, chunks):
            if "_checkpoints" not in path:
                return
            if not manager_of(trainer).status().is_store_failing:
                raise OSError(errno.EIO, "Input/output error")
            wait_until(lambda: trainer.global_step == 12)
            note("in flight", path.split("-step")[-1].split("/")[0])
            original(self, path, chunks)

        settle(trainer)
        original, Folder._write = Folder._write, write

    run = SCRIPT.launch(tmp_path, At(3, hang_after_one_error)).ok()
    assert {step for key, step in run.events() if key == "in flight"} == {"3", "12"}


@pytest.mark.parametrize("rank", [0, 1])
def test_full_disk_on_one_rank_hangs_none(tmp_path, rank):
    fill, free = disk_fills(4, rank)
    script = Script(train=lambda: loader(32), val=None, ranks=2)
    run = script.launch(tmp_path, fill, free(9), *settle_around(9), every_n_train_steps=3, keep_last=9).ok()
    assert run.output.count("no space left") == 1
    assert steps(tmp_path) == [12, 9, 3]
    assert len(os.listdir(tmp_path / "job/_checkpoints")) == 3


@pytest.mark.parametrize("ranks", [1, 2])
def test_job_fails_after_max_outage(tmp_path, ranks):
    linger = At(5, lambda trainer: (settle(trainer), time.sleep(0.2)))
    run = Script(ranks=ranks, val=None).launch(tmp_path, disk_fills(3)[0], linger, max_outage="0.1s").ends_with(1)
    assert "failing for more than max_outage=0.1 s" in run.output
    assert "epoch 2" not in run
    assert steps(tmp_path)[0] == 2


@pytest.mark.parametrize("ranks", [1, 2])
def test_failed_final_save_is_an_error(tmp_path, ranks):
    run = Script(ranks=ranks).launch(tmp_path, disk_fills(3)[0], max_outage=3).ends_with(1)
    assert "epoch 2" in run
    assert "its final state was not saved" in run.output


@pytest.mark.parametrize("ranks", [1, 2])
def test_newer_attempt_wins_whatever_the_clocks_say(tmp_path, ranks):
    script, store, go = Script(train=lambda: loader(16 * ranks), ranks=ranks), tmp_path / "store", tmp_path / "go"

    def be_cut_off(trainer):
        settle(trainer)
        note("cut off")
        wait_until(go.exists)

    older = script.launch(store, At(5, be_cut_off), before=lambda: setattr(time, "time", lambda: 4e9))
    wait_until(lambda: "cut off" in older)
    assert script.launch(store, kill_at(8)).killed()["start"] == 4
    before = {folder: contents(folder) for folder in folders(store)}
    go.touch()
    assert "Attempt 2 of job job has taken over, so attempt 1 stops" in older.ends_with(1).output
    assert {folder: contents(folder) for folder in folders(store)} == before
    last = script.launch(store).ok()
    assert (last["start"], last["result"]) == (7, script.result())
    assert len(os.listdir(store / "job/_checkpoints")) == 3


def test_checkpoint_pruned_during_a_read_is_no_damage(tmp_path):
    SCRIPT.launch(tmp_path, kill_at(4)).killed()

    def let_another_attempt_overtake():
        read = Folder._read_into

        def overtaken(self, path, buffers):
            if path.endswith(".safetensors"):
                Folder._read_into = read
                (tmp_path / "reading").touch()
                wait_until((tmp_path / "overtaken").exists)
            return read(self, path, buffers)

        Folder._read_into = overtaken

    slow = SCRIPT.launch(tmp_path, before=let_another_attempt_overtake, max_rollback_steps=0)
    wait_until((tmp_path / "reading").exists)
    SCRIPT.launch(tmp_path, kill_at(9)).killed()
    (tmp_path / "overtaken").touch()
    assert slow.ok()["start"] == 8
    assert "damaged" not in slow.output


def test_bytes_harmed_on_the_way_are_read_again(tmp_path):
    SCRIPT.launch(tmp_path, kill_at(4)).killed()

    def garble_each_file_once():
        read, seen = Folder._read_into, set()

        def garbling(self, path, buffers):
            size = read(self, path, buffers)
            buffers[0][0] ^= path not in seen
            seen.add(path)
            return size

        Folder._read_into = garbling

    assert SCRIPT.launch(tmp_path, before=garble_each_file_once).ok()["start"] == 3


def test_write_that_hangs_is_never_committed_behind_its_back(tmp_path):
    def hang_once(trainer):
        def write(self, path, chunks):
            if "_checkpoints" in path:
                Folder._write = original
                wait_until(lambda: trainer.global_step == 12)
            original(self, path, chunks)

        settle(trainer)
        original, Folder._write = Folder._write, write

    run = SCRIPT.launch(tmp_path, At(4, hang_once), every_n_train_steps=3, keep_last=9).ok()
    assert "The save at step 6 failed" in run.output
    assert 6 not in steps(tmp_path)


def test_failed_saves_make_room_for_the_next(tmp_path, monkeypatch):
    """The disk is full from the second file on, unless what failed saves have left is gone."""
    manager, write = start_attempt(tmp_path)[0], Folder._write

    def filling(self, path, chunks):
        if path.endswith(".json"):
            raise OSError(errno.ENOSPC, "No space left on device")
        write(self, path, chunks)

    monkeypatch.setattr(Folder, "_write", filling)
    assert save(manager, 1, 2, 3, 4).committed is None
    assert [name.step for name in manager.job.history().files] == [4]


@pytest.mark.parametrize(("ranks", "rank"), [(1, 0), (2, 1)])
def test_folder_that_vanishes_is_an_outage_and_is_not_made_again(tmp_path, ranks, rank):
    """Each rank has a mount of its own, and one of them goes for a while."""
    (tmp_path / "disk").mkdir()
    mounts = [tmp_path / f"mount{number}" for number in range(ranks)]
    for mount in mounts:
        mount.symlink_to("disk")
    unmount = At(4, lambda trainer: (settle(trainer), mounts[rank].unlink()), rank=rank)
    remount = At(8, lambda trainer: (settle(trainer), mounts[rank].symlink_to("disk")), rank=rank)
    script, options = Script(train=lambda: loader(16 * ranks), val=None, ranks=ranks), {"every_n_train_steps": 3}
    callbacks = unmount, remount, *settle_around(9)
    run = Launch(lambda: script.main(mounts[int(os.environ.get("LOCAL_RANK", 0))], *callbacks, **options), ranks).ok()
    assert "The save at step 6 failed" in run.output
    assert "the job's folder has vanished" in run.output
    assert steps(tmp_path / "disk") == [12, 9, 3]


def test_store_that_is_emptied_under_a_job_is_reported_once(place, caplog):
    manager, _ = start_attempt(place.url, storage_options=place.options)
    save(manager, 1)
    for key in manager.job.store.list():
        manager.job.store.delete(key)
    assert save(manager, 2, 3).committed.step == 3
    assert caplog.text.count("record has vanished") == 1
    assert start_attempt(place.url, storage_options=place.options)[1] == 3
