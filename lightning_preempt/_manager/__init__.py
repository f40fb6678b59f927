"""One job's checkpoints: which to resume from, when to save, and what to keep. Knows no Trainer."""
