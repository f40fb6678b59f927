"""Short digests that tell which tensors the ranks have in common.

DDP keeps equal only what its reducer manages, and only while every optimizer is deterministic. Buffers, layers
unfrozen after the start, ignored parameters and callbacks' state may all differ. So equality is measured, not assumed.
"""

from collections.abc import Mapping

import torch
import xxhash

from lightning_preempt._io.plan import SHARD_BYTES
from lightning_preempt._io.staging import as_integers

_COLUMNS = 1021  # A prime, so that the table lines up with no tensor's own rows.


def fingerprints(tensors: Mapping[str, torch.Tensor]) -> dict[str, int]:
    """Covers the name, dtype, shape and contents."""
    # Everything is queued on the device before the first transfer waits for it.
    contents = {name: _bytes(t) if t.is_cpu else marginal_sums(t) for name, t in tensors.items()}
    result = {}
    for name, tensor in tensors.items():
        digest = xxhash.xxh3_64(f"{name} {tensor.dtype} {tensor.shape}".encode())
        digest.update(contents[name].cpu().numpy().data)
        result[name] = digest.intdigest()
    return result


def marginal_sums(tensor: torch.Tensor) -> torch.Tensor:
    """Row and column sums of the tensor's bits laid out as a table: any changed or moved value changes one.

    This lets an accelerator condense a tensor about 500 times before the host hashes it.
    """
    data = _bytes(tensor)
    aligned = data.storage_offset() % 4 == 0
    length = len(data) - len(data) % (4 * _COLUMNS)
    body = data[:length] if aligned else data[:length].clone()
    sums = [data[length:].to(torch.int32)]
    if length:
        for table in body.view(torch.int32).view(-1, _COLUMNS).split(SHARD_BYTES // (4 * _COLUMNS)):
            sums += [table.sum(0, dtype=torch.int32), table.sum(1, dtype=torch.int32)]
    return torch.cat(sums)


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    if not tensor.numel():
        return torch.empty(0, dtype=torch.uint8, device=tensor.device)
    return as_integers(tensor).contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8)
