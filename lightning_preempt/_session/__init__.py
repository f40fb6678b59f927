"""One protected training: which it is, its resume, when to save, and how to stop. Begin at `session`."""
