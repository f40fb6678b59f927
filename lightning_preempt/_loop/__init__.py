"""All that knows a loop written by hand: its state, its data and its course. It imports no Lightning."""
