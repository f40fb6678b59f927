"""Reads tensors and NumPy arrays alike, and leaves no trace on them."""

import ctypes
import mmap
from typing import Any

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray

from lightning_preempt._values import dtensors

SAMPLES = 256  # Of an array or a list that is not read whole.
SPARSE_PARTS = {
    "sparse_csr": ("crow_indices", "col_indices", "values"),
    "sparse_bsr": ("crow_indices", "col_indices", "values"),
    "sparse_csc": ("ccol_indices", "row_indices", "values"),
    "sparse_bsc": ("ccol_indices", "row_indices", "values"),
    "sparse_coo": ("_indices", "_values"),
}
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def is_array(value: object) -> bool:
    """Whether `value` is a dense tensor or array of numbers."""
    if isinstance(value, torch.Tensor):
        if dtensors.is_distributed(value):
            return is_array(value._local_tensor)
        if type(value) not in (torch.Tensor, torch.nn.Parameter) or value.layout != torch.strided:
            return False
        return not (value.is_meta or value.is_quantized or value.is_nested or is_freed(value))
    return isinstance(value, np.ndarray) and is_plain_dtype(value.dtype)


def is_freed(tensor: torch.Tensor) -> bool:
    """As offloading leaves a tensor, with its shape and no memory."""
    return tensor.is_cpu and tensor.data_ptr() == tensor.storage_offset() * tensor.itemsize and tensor.numel() > 0


def is_labelled_tensor(value: object) -> bool:
    """Whether it is of a subclass that only adds a name and methods, as torchvision's `Image` is."""
    cls = type(value)
    is_subclass = issubclass(cls, torch.Tensor) and cls is not torch.Tensor and not issubclass(cls, torch.nn.Parameter)
    if not (is_subclass and isinstance(value, torch.Tensor)):
        return False
    return not torch._C._dispatch_keys(value).has(torch._C.DispatchKey.Python) and is_array(unlabelled(value))


def is_wrapper(value: object) -> bool:
    """Whether it is of a subclass that is made of other tensors, as a quantized one of torchao is."""
    return isinstance(value, torch.Tensor) and hasattr(value, "__tensor_flatten__") and not value.is_nested


def unlabelled(tensor: torch.Tensor) -> torch.Tensor:
    with torch._C.DisableTorchFunctionSubclass():
        return tensor.as_subclass(torch.Tensor)


def is_plain_dtype(dtype: np.dtype[Any]) -> bool:
    """Whether its items are bytes that mean the same in another process."""
    return dtype.kind != "T" and not dtype.hasobject


def is_mapped(array: Any) -> bool:
    """Whether its memory is that of a file."""
    while isinstance(array, np.ndarray):
        array = array.base
    return isinstance(array, mmap.mmap)


def torch_name(value: torch.dtype | torch.layout) -> str:
    return str(value).removeprefix("torch.")


def dense_parts(array: Any) -> list[Any]:
    """The dense arrays that this rank holds of a tensor of any layout, of a NumPy array or of a bytearray."""
    if isinstance(array, bytearray):
        return [np.frombuffer(bytes(array), np.uint8)]
    if not isinstance(array, torch.Tensor):
        return [array]
    if is_labelled_tensor(array):
        return [unlabelled(array)]
    if array.layout is torch.strided:
        return [dtensors.local(array)]
    return [getattr(array.detach(), part)() for part in SPARSE_PARTS[torch_name(array.layout)]]


def size_in_bytes(array: Any) -> int:
    return sum(part.nbytes for part in dense_parts(array))


def copy_on_host(array: Any) -> Any:
    return array.detach().to("cpu", copy=True) if isinstance(array, torch.Tensor) else array.copy()


def overwrite(array: Any, contents: Any) -> None:
    """Copies `contents` into a dense array, where they fit and it can be written."""
    if isinstance(array, torch.Tensor):
        if (local := dtensors.local(array)).shape == dtensors.local(contents).shape:
            local.data.copy_(dtensors.local(contents))
    elif array.flags.writeable and array.shape == contents.shape:
        np.copyto(array, contents)


def array_bytes(array: Any) -> bytes:
    if isinstance(array, torch.Tensor):
        dense = _dense_on_host(array)
        return bytes(memory_of(dense))
    return np.ndarray.tobytes(array)


def checksum(array: Any) -> int:
    """Without a copy, where the array lies in one piece on the host."""
    if isinstance(array, torch.Tensor):
        dense = _dense_on_host(array)
        return xxhash.xxh3_64_intdigest(memory_of(dense))
    return xxhash.xxh3_64_intdigest(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)


def _dense_on_host(tensor: torch.Tensor) -> torch.Tensor:
    return as_integers(dtensors.local(tensor).detach().resolve_conj().resolve_neg()).cpu().contiguous()


def sample(array: Any) -> Any:
    """Evenly spread items, at a cost that does not grow with the array."""
    array = dtensors.local(array).detach() if isinstance(array, torch.Tensor) else array.view(np.ndarray)
    size = int(np.prod(array.shape))
    if size <= SAMPLES:
        return array
    index = np.unravel_index(spread(size, SAMPLES), tuple(array.shape))
    if isinstance(array, torch.Tensor):
        return array[tuple(torch.from_numpy(np.ascontiguousarray(each)) for each in index)]
    return array[index]


def spread(size: int, count: int) -> NDArray[np.int64]:
    return np.linspace(0, size - 1, min(size, count), dtype=np.int64)


def memory_of(tensor: torch.Tensor) -> memoryview:
    """Valid while this contiguous tensor lives. `Tensor.numpy` would forbid the script ever to resize it."""
    return memoryview((ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr()) if tensor.nbytes else b"")


def as_integers(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory under a dtype that every device can copy, bit for bit."""
    return tensor.view(_INTEGERS.get(tensor.itemsize, tensor.dtype))
