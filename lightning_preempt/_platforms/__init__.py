"""What the platform tells us: which job this is, and that it is about to end. Uses the standard library alone."""
