"""From a state tree to a committed folder and back, across ranks. Knows torch and the store, but not Lightning."""
