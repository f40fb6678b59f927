"""What Lightning's checkpoint leaves out. Each part captures and restores itself, and knows no Trainer."""
