"""A folder for the PYTHONPATH of a rehearsal."""
