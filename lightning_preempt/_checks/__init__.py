"""The evidence that a resume was exact: fingerprints of steps, and how two are compared. No torch."""
