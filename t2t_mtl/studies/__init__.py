"""Multi-run experiments: sweeps, Taskonomy, task grouping and few-shot adaptation."""
