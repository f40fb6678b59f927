"""`make test-gpu` runs this folder by itself, so it needs no storage client and no server."""

import os

os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # A process that has touched CUDA cannot fork test jobs.

import tests.support.guard.sitecustomize  # noqa: F401  # isort: skip
import torch._dynamo  # isort: skip

torch.set_num_threads(1)
