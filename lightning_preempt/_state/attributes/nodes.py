"""A changed value as plain data.

A number stands for itself. Anything else is a list that begins with its tag. `in_place` says that training changed
the very object that was there at the start, so whoever else holds that object must see the change too.
"""

from typing import Any

import numpy as np
import torch

from lightning_preempt._values.arrays import (
    copy_on_host,
)

Node = Any  # Holds the user's own values.

NUMBERS = {type(None), bool, int, float}


class CannotKeep(Exception):
    """The reason reads on from the attribute's name."""


def tag_of(node: Node) -> str | None:
    return node[0] if type(node) is list else None


def copied(node: Node) -> Node:
    """With arrays of its own, on the host, for a capture that outlives the moment."""
    if isinstance(node, torch.Tensor | np.ndarray | bytearray):
        return copy_on_host(node)
    if type(node) is dict:
        return {name: copied(each) for name, each in node.items()}
    if type(node) is list and not NUMBERS.issuperset(map(type, node)):
        return [copied(each) for each in node]
    return node
