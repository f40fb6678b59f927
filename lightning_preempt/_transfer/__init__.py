"""Saving and loading whole checkpoints, across ranks. Knows torch and the store, but not Lightning."""
