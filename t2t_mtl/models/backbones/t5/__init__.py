"""T5 without padding: one definition for training, scoring and decoding on every device."""
