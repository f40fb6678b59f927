"""The position within one data loader. Begin at `positions`."""
