"""A second device in host memory. It computes on the CPU, and is as strict as CUDA about mixing devices."""

import weakref
from types import SimpleNamespace

import torch
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

DEVICE = torch.device("privateuseone", 0)
MAY_MIX = {"copy_", "_has_compatible_shallow_copy_type", "_parse_to", "is_set_to"}
memory = SimpleNamespace(now=0, peak=0)
generator = SimpleNamespace(state=torch.zeros(8, dtype=torch.uint8), times_set=0)


def tensors_in(value):
    return [each for each in tree_leaves(value) if isinstance(each, torch.Tensor) and each.layout == torch.strided]


def is_there(tensor):
    return hasattr(tensor.untyped_storage(), "is_on_device")


def put_there(value):
    for storage in (each.untyped_storage() for each in tensors_in(value) if not is_there(each)):
        storage.is_on_device = True
        count(storage.nbytes())
        weakref.finalize(storage, count, -storage.nbytes())
    return value


def count(size):
    memory.now += size
    memory.peak = max(memory.peak, memory.now)


def move(tensor, *arguments, copy=False, **options):
    device, dtype, *_ = torch._C._nn._parse_to(*arguments, **options) if arguments or options else (None, None)
    like = arguments[0] if arguments and isinstance(arguments[0], torch.Tensor) else tensor
    goes_there = is_there(like) if device is None or like is not tensor else device.type == DEVICE.type
    moved = tensor.to(dtype or tensor.dtype, copy=copy or goes_there != is_there(tensor))
    return put_there(moved) if goes_there else moved


class StandIn(TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), options=None):
        name, options = getattr(function, "__name__", ""), dict(options or {})
        if name in ("to", "cpu"):
            return move(*arguments, **options) if name == "to" else move(arguments[0], "cpu")
        if (device := options.get("device")) is not None and name != "_parse_to":
            result = function(*arguments, **{**options, "device": "cpu"})
            goes_there = torch.device(device).type == DEVICE.type
            return put_there(result.clone() if name == "as_tensor" else result) if goes_there else result
        tensors = tensors_in([arguments, options])
        if not any(map(is_there, tensors)) or name in MAY_MIX:
            return function(*arguments, **options)
        attribute = function.__self__.__name__ if name in ("__get__", "__set__") else None
        if name == "__get__" and attribute in ("device", "is_cpu"):
            return DEVICE if attribute == "device" else False
        if name in ("numpy", "__array__") and not options.get("force"):
            raise TypeError("Cannot convert a tensor on the device to NumPy.")
        if attribute != "data":
            self.check(name, tensors, arguments)
        return put_there(function(*arguments, **options))

    def check(self, name, tensors, arguments):
        """A single number on the host may join in, except as the target or in a fused kernel. So may an index."""
        is_in_place = name.endswith("_") and not name.endswith("__")
        for tensor in tensors[:1] if name == "__getitem__" else tensors:
            is_number = tensor.dim() == 0 and "_fused_" not in name and not (is_in_place and tensor is arguments[0])
            if not (is_there(tensor) or is_number):
                raise RuntimeError(f"Expected all tensors of {name} to be on the same device.")


class Accelerator(CPUAccelerator):
    def setup_device(self, device):
        pass


def set_rng_state(state, device):
    generator.state, generator.times_set = state.clone(), generator.times_set + 1


def trainer_settings():
    """Switches the device on for the rest of this thread's life."""
    torch.privateuseone = SimpleNamespace(get_rng_state=lambda _: generator.state.clone(), set_rng_state=set_rng_state)
    StandIn().__enter__()
    return {"accelerator": "auto", "strategy": SingleDeviceStrategy(DEVICE, Accelerator())}
