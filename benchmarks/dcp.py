"""The peer `torch.distributed.checkpoint`, with a reused stager and as many connections as we have."""

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint._fsspec_filesystem import FsspecReader, FsspecWriter
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.utils._pytree import tree_map


class Dcp:
    def __init__(self):
        self.stager = DefaultStager(StagingOptions(torch.cuda.is_initialized(), False, False, False))
        self.stager._state_dict_stager.close = lambda: None  # Torch 2.11 would make it unusable after one save.

    def save(self, state, path):
        writer = FsspecWriter(path, sync_files=False, thread_count=16) if "://" in path else dcp.FileSystemWriter(path)
        self.saving = dcp.async_save(state, storage_writer=writer, async_stager=self.stager, no_dist=True)

    def wait(self):
        getattr(self.saving, "upload_completion", self.saving).result()

    def load(self, state, path):
        return self.load_into(tree_map(torch.empty_like, state), path)

    def load_into(self, into, path):
        dcp.load(into, storage_reader=FsspecReader(path) if "://" in path else dcp.FileSystemReader(path), no_dist=True)
        return into
