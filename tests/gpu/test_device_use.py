"""What we ask of a device and its driver. These run on stand-ins, which count."""

import gc
import os
import re
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import lightning as L
import pytest
import torch

from lightning_preempt._io import host_memory
from lightning_preempt._io.cuda import PinnedMemory
from tests.gpu.test_resume import MovesItsAverage, on
from tests.support import stand_in
from tests.support.processes import Launch, note
from tests.support.training import Model, Script, kill_at


def test_stand_in_refuses_what_cuda_refuses():
    def main():
        stand_in.trainer_settings()
        here, there = torch.ones(2), torch.ones(2).to(stand_in.DEVICE)
        assert ((there[:1] * 2).device, there.cpu().device, (there + torch.tensor(1)).is_cpu) == (
            stand_in.DEVICE,
            here.device,
            False,
        )
        for mistake in (lambda: here + there, lambda: torch.stack([here, there]), there.numpy):
            with pytest.raises((RuntimeError, TypeError), match="device"):
                mistake()

    Launch(main).ok()


class Wide(Model):
    def __init__(self):
        super().__init__()
        self.backbone.insert(
            2, torch.nn.Sequential(*(torch.nn.Linear(*sizes) for sizes in [(8, 99), *[(99, 99)] * 9, (99, 8)]))
        )


class NotesPeak(L.Callback):
    def on_train_end(self, trainer, module):
        note("peak", stand_in.memory.peak)
        note("times set", stand_in.generator.times_set)

    def on_train_batch_start(self, *_):
        stand_in.generator.state += 1  # As dropout would move it.

    def on_train_batch_end(self, *_):
        note("generator", stand_in.generator.state.tolist())


def test_neither_a_save_nor_a_resume_holds_state_twice_or_sets_an_unmoved_generator(tmp_path):
    script = Script(Wide, callbacks=lambda: [MovesItsAverage(), NotesPeak()], trainer=on("stand-in"))
    plain, saving = script.launch().ok(), script.launch(tmp_path / "saving").ok()
    script.launch(tmp_path, kill_at(7)).killed()
    resumed = script.launch(tmp_path).ok()
    assert resumed["start"] == 6
    weights = sum(each.nbytes for each in Wide().parameters())
    assert plain["peak"] > 4 * weights
    assert max(saving["peak"], resumed["peak"]) < plain["peak"] + weights / 20
    assert saving["times set"] == 0
    assert resumed["generator"] == plain["generator"]


def test_dropout_within_an_rnn_is_warned_of(tmp_path):
    def model():
        module = Model()
        module.recurrent = torch.nn.GRU(2, 2, num_layers=2, dropout=0.1)
        return module

    script = Script(model, trainer=on("stand-in"))
    script.launch(tmp_path, kill_at(3)).killed()
    assert "cuDNN keeps an RNN's dropout state" in script.launch(tmp_path).ok().output


def is_mapped(address):
    ranges = re.findall(r"^([0-9a-f]+)-([0-9a-f]+) ", Path("/proc/self/maps").read_text(), re.MULTILINE)
    return any(int(start, 16) <= address < int(end, 16) for start, end in ranges)


def test_forked_worker_gets_no_staging_buffer_and_frees_none():
    held = [host_memory.allocate(64 << 20)]
    address = held[0].ctypes.data + (1 << 20)
    assert (held[0].ctypes.data % os.sysconf("SC_PAGE_SIZE"), is_mapped(address)) == (0, True)

    def worker():
        note("inherited", is_mapped(address))
        own = torch.ones(64 << 20, dtype=torch.uint8)  # The kernel may well put this in the hole.
        held.clear()
        gc.collect()
        note("sum", own.sum().item())

    run = Launch(worker).ok()
    assert (run["inherited"], run["sum"]) == (False, 64 << 20)


@pytest.mark.parametrize("error", [0, 2])
def test_failure_to_pin_is_not_left_for_the_scripts_next_kernel(monkeypatch, error):
    latched, freed = [], []

    def register(*_):
        latched.extend([error] * bool(error))
        return error

    def launch_kernel(tensor, value):
        if latched:
            raise RuntimeError(f"CUDA error {latched.pop()}")

    runtime = SimpleNamespace(cudaHostRegister=register, cudaHostUnregister=freed.append)
    monkeypatch.setattr(torch.cuda, "cudart", lambda: runtime)
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    monkeypatch.setattr(torch.Tensor, "fill_", launch_kernel)
    memory = host_memory.allocate(4096)
    PinnedMemory(memory, torch.device("cpu"))
    assert (latched, freed) == ([], [] if error else [memory.ctypes.data])
