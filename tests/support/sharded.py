"""FSDPStrategy and DeepSpeedStrategy on CPU ranks. Only the device is changed: sharding and collectives are real."""

import importlib
import os
from unittest import mock

import torch
from lightning.pytorch import strategies
from torch.distributed.fsdp import FullyShardedDataParallel

os.environ["DS_ACCELERATOR"] = "cpu"


def import_deepspeed():
    """With all that it would import later, and without the code that it would compile."""
    import deepspeed.runtime.zero.muon.muon_optimizer

    importlib.import_module("deepspeed.comm.torch").build_shm_op = lambda: None
    deepspeed.accelerator.get_accelerator().is_fp16_supported = lambda: True


class Fsdp(strategies.FSDPStrategy):
    """`mesh` is the number of replicas and of shards."""

    def __init__(self, mesh=None, **options):
        super().__init__(**options, **({"device_mesh": "to come"} if mesh else {}))
        self.mesh = mesh

    def setup_environment(self):
        super().setup_environment()
        if self.mesh:
            self.kwargs["device_mesh"] = torch.distributed.init_device_mesh("cpu", self.mesh, mesh_dim_names=("r", "s"))
        # With the model on the CPU already, FSDP's offload for a whole state_dict would read memory that it has freed.
        torch.distributed.fsdp.FullStateDictConfig.offload_to_cpu = property(lambda _: False, lambda *_: None)
        wrap = FullyShardedDataParallel.__init__
        FullyShardedDataParallel.__init__ = lambda *args, **options: wrap(
            *args, **{**options, "device_id": torch.device("cpu")}
        )


class DeepSpeed(strategies.DeepSpeedStrategy):
    """`extra` goes on top of the config that the arguments make."""

    def __init__(self, extra=(), stage: int = 2, **options):
        buckets = {"allgather_bucket_size": 100_000, "reduce_bucket_size": 100_000}
        super().__init__(**{**buckets, "overlap_comm": False, "stage": stage, **options})
        self.config["zero_force_ds_cpu_optimizer"] = False  # That one would have to be compiled.
        for key, value in dict(extra).items():
            self.config[key] = {**self.config.get(key, {}), **value}

    def setup_environment(self):
        import_deepspeed()
        with mock.patch.object(strategies.deepspeed, "_validate_device_index_selection", create=True):
            strategies.DDPStrategy.setup_environment(self)

    def init_deepspeed(self):
        with mock.patch.object(DeepSpeed, "root_device", torch.device("cpu", self.local_rank)):
            super().init_deepspeed()
