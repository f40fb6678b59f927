"""DTensors: which part of the whole a rank holds."""

import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple, TypeGuard, cast

import torch

from lightning_preempt._errors import ConfigurationError

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor as DTensor  # Slow to import.

Shape = tuple[int, ...]


class DTensorPart(NamedTuple):
    """The box of a DTensor that one rank holds."""

    whole: Shape
    offset: Shape
    shape: Shape

    @property
    def is_whole(self) -> bool:
        return self.shape == self.whole

    def boxes(self, offset: Shape, shape: Shape) -> Iterator[tuple[int, Shape, Shape]]:
        """Where a box of this part lies in the whole. See `FlatPart.boxes`."""
        yield 0, tuple(map(sum, zip(offset, self.offset, strict=True))), shape


def is_distributed(value: object) -> TypeGuard["DTensor"]:
    module = sys.modules.get("torch.distributed.tensor")
    return isinstance(value, getattr(module, "DTensor", ()))


def local(tensor: torch.Tensor) -> torch.Tensor:
    return cast("DTensor", tensor.detach()).to_local() if is_distributed(tensor) else tensor


def part_of(tensor: "DTensor") -> DTensorPart:
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    mesh = tensor.device_mesh
    placements = tensor.placements
    shape, offset = compute_local_shape_and_global_offset(tensor.shape, mesh, placements)
    # Under tensor parallelism, FSDP splits what is already split. A part is one box only for even sizes.
    is_strided = any(getattr(each, "split_factor", 1) > 1 for each in placements)
    is_scattered = is_strided and tensor.shape[0] % mesh.size() != 0
    if is_scattered or any(each.is_partial() for each in placements) or tuple(shape) != local(tensor).shape:
        raise ConfigurationError(
            f"A DTensor of shape {list(tensor.shape)} with the placements {placements} cannot be saved by parts. "
            "Reduce a partial tensor first, and under two-dimensional sharding use sizes that the mesh divides."
        )
    return DTensorPart(tuple(tensor.shape), tuple(offset), tuple(shape))


def like(template: "DTensor", part: torch.Tensor) -> torch.Tensor:
    """The DTensor that is laid out as `template` is, and of which this rank holds `part`."""
    return type(template).from_local(
        part, template.device_mesh, template.placements, shape=template.shape, stride=template.stride()
    )
