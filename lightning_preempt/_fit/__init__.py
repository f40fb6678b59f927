"""One call of `Trainer.fit` under our protection: where it starts, when it saves, and how it stops."""
