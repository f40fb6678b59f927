"""These need a GPU."""

import os
import subprocess
import sys

import pytest

from tests.support.commands import Command

# Asked in another process, since one that has touched CUDA cannot fork test jobs.
COUNT = "import torch; print(torch.cuda.device_count())"
GPUS = int(subprocess.check_output([sys.executable, "-c", COUNT])) if os.path.exists("/dev/nvidiactl") else 0
pytestmark = pytest.mark.skipif(not GPUS, reason="needs a CUDA device")

ROUND_TRIP = """
import sys, torch
from lightning_preempt import ShardedCheckpointIO
state = {str(dtype): torch.randn(3000, 3000, device="cuda").to(dtype) for dtype in (torch.float32, torch.bfloat16)}
expected = {name: tensor.cpu() for name, tensor in state.items()}
io = ShardedCheckpointIO()
torch.cuda.reset_peak_memory_stats()
before = torch.cuda.memory_allocated()
io.save_checkpoint(state, "store")
for tensor in state.values():
    tensor.zero_()
loaded = io.load_checkpoint("store")
assert torch.cuda.max_memory_allocated() == before
assert all(loaded[name].equal(tensor) for name, tensor in expected.items())
"""
RESUME = """
import sys
from tests.support.sweep import assert_exact_everywhere
from tests.support.training import Script
from pathlib import Path
script = Script(ranks=int(sys.argv[1]), trainer={"accelerator": "cuda", "deterministic": True})
assert_exact_everywhere(script, Path.cwd(), stride=4)
"""


def test_round_trip_takes_no_device_memory(tmp_path):
    Command("-c", ROUND_TRIP, cwd=tmp_path).ok()


@pytest.mark.parametrize("ranks", [1, 2])
def test_resume_is_exact(tmp_path, ranks):
    if ranks > GPUS:
        pytest.skip(f"needs {ranks} CUDA devices")
    Command("-c", RESUME, ranks, cwd=tmp_path, PYTORCH_NVML_BASED_CUDA_CHECK="1").ok()
