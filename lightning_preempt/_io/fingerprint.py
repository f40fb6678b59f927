"""Short digests of tensors. They tell which the ranks have in common, and whether a late copy is of the right step.

DDP keeps equal only what its reducer manages, and only while every optimizer is deterministic. Buffers, layers
unfrozen after the start, ignored parameters and callbacks' state may all differ. So equality is measured, not assumed.
"""

from collections.abc import Collection, Mapping, Sequence

import torch
import xxhash

from lightning_preempt._io.plan import SHARD_BYTES
from lightning_preempt._store.threads import in_parallel
from lightning_preempt._values.arrays import as_integers, memory_of

_COLUMNS = 1021  # A prime, so that the table lines up with no tensor's own rows.


def fingerprints(tensors: Mapping[str, torch.Tensor], *, unread: Collection[str] = ()) -> dict[str, int]:
    """Covers the name, dtype, shape and, but for the `unread`, the contents."""
    read = {name: tensor for name, tensor in tensors.items() if name not in unread}
    contents = dict(zip(read, digests(list(read.values())), strict=True))
    return {
        name: xxhash.xxh3_64_intdigest(f"{name} {tensor.dtype} {tensor.shape} {contents.get(name)}".encode())
        for name, tensor in tensors.items()
    }


def digests(tensors: Sequence[torch.Tensor]) -> list[int]:
    """Each is taken on its own device, and on the CPU with as many threads as torch has."""
    # Everything is queued on the device before the first transfer waits for it.
    contents = [tensor if tensor.is_cpu else marginal_sums(tensor) for tensor in tensors]
    is_large = sum(each.nbytes for each in contents) > max(SHARD_BYTES, len(contents) << 16)
    if is_large and (threads := torch.get_num_threads()) > 1:
        return in_parallel(digest_on_host, contents, threads)
    return list(map(digest_on_host, contents))


def digest_on_host(tensor: torch.Tensor) -> int:
    dense = tensor if tensor.is_cpu and tensor.is_contiguous() else _bytes(tensor).cpu()
    return xxhash.xxh3_64(memory_of(dense)).intdigest()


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
