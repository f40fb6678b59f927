"""What lies in the store, and how it gets there. Knows fsspec; never imports torch."""
