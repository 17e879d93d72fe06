"""Few-shot adaptation to a held-out group or task."""
