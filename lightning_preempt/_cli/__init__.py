"""The `lightning-preempt` command."""
