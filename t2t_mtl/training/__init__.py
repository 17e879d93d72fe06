"""The training loop, with balancing, conflict measurement and checkpoints."""
