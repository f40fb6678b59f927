"""Any range of a flattened tensor is stored as boxes of the whole, and any other range is read from those."""

import itertools
import math

import torch
from hypothesis import given
from hypothesis import strategies as st

from lightning_preempt._io.assembly import Assembly
from lightning_preempt._io.fragments import FlatPart
from lightning_preempt._io.plan import region
from lightning_preempt._store.backends import scatter
from lightning_preempt._store.manifest import Piece, StoredTensor


@given(st.lists(st.integers(1, 4), max_size=4).map(tuple), st.data())
def test_ranges_round_trip(shape, data):
    whole = torch.arange(size := math.prod(shape), dtype=torch.int32)
    cuts = st.lists(st.integers(0, size), min_size=2, max_size=2).map(sorted)
    pieces, files = [], {}
    for start, stop in itertools.pairwise([0, *data.draw(cuts), size]):
        files[file := f"file{len(files)}"] = whole[start:stop].numpy().tobytes()
        for before, offset, box in FlatPart(shape, start, stop - start).boxes((0,), (stop - start,)):
            assert whole.view(shape)[region(offset, box)].flatten().equal(whole[start + before :][: math.prod(box)])
            pieces.append(Piece(file, 4 * before, offset, box))
    stored = StoredTensor("int32", 4, shape, pieces)
    assert stored.is_filled
    start, stop = data.draw(cuts)
    assembly = Assembly({"t": stored}, {"t": FlatPart(shape, start, stop - start)})
    for file in assembly.files:
        with assembly.receiving(file, len(files[file])) as buffers:
            scatter(memoryview(files[file]), buffers)
    assert assembly.tensors["t"].equal(whole[start:stop])
