"""A job whose own process group works while a new gloo group cannot, as on a cluster that is set up for NCCL alone."""

import os

import torch.distributed as dist


def use_other_backend():
    """Returns its name."""

    def connect(store, rank, size, timeout):
        options = dist.ProcessGroupGloo._Options()
        options._devices, options._timeout = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")], timeout
        return dist.ProcessGroupGloo(store, rank, size, options)

    os.environ["GLOO_SOCKET_IFNAME"] = "no-such-interface"
    dist.Backend.register_backend("other", connect, devices=["cpu"])
    return "other"
