"""State trees to shards and back. Knows torch, but neither Lightning nor the store's I/O."""
