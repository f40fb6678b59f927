"""`lightning-preempt rehearse`: runs the user's own command undisturbed and then interrupted, and compares."""
