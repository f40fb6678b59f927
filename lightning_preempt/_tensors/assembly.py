"""Fills whole tensors from shards, in whatever order and on whatever threads the shards arrive."""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from lightning_preempt._store.manifest import Piece, StoredTensor
from lightning_preempt._tensors.plan import region
from lightning_preempt._tensors.rebuild import dtype_named


class Assembly:
    def __init__(self, stored: Mapping[str, StoredTensor]) -> None:
        self.tensors: dict[str, torch.Tensor] = {}
        self._targets: dict[str, list[tuple[Piece, Any]]] = defaultdict(list)
        for name, entry in stored.items():
            tensor = self.tensors[name] = torch.empty(entry.shape, dtype=dtype_named(entry.dtype), device="cpu")
            if tensor.itemsize != entry.itemsize:
                raise ValueError(f"{entry.dtype} does not have items of {entry.itemsize} bytes")
            for piece in entry.pieces:
                items = tensor.view(-1).view(torch.uint8).numpy().reshape(*entry.shape, entry.itemsize)
                self._targets[piece.file].append((piece, items[region(piece.offset, piece.shape)]))

    @property
    def files(self) -> list[str]:
        return list(self._targets)

    def place(self, file: str, data: bytes) -> None:
        for piece, target in self._targets[file]:
            # NumPy, because it copies without the GIL and takes read-only bytes.
            source = np.frombuffer(data, np.uint8, count=math.prod(target.shape), offset=piece.start)
            np.copyto(target, source.reshape(target.shape))
